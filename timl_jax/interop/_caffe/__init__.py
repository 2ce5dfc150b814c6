"""Caffe's files in."""
