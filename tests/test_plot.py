import dataclasses

import numpy as np

import timl_jax as timl
from tests.helpers import refuses


def test_curves_show_the_history(trained):
    figure = timl.plot.curves(trained[1])
    assert [list(axes.lines[0].get_ydata()) for axes in figure.axes] == [trained[1].loss, trained[1].accuracy]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_wrong_prediction_is_marked_and_names_stay_text(digits):
    data = timl.data.Dataset(digits.test.images[:2], [0, 1], ["$\\oops$", "b"])
    figure = timl.plot.images(data, np.array([[0.9, 0.1], [0.8, 0.2]]))
    assert [(axes.get_title(), axes.title.get_color()) for axes in figure.axes] == [
        ("$\\oops$", "black"),
        ("$\\oops$\n(is b)", "tab:red"),
    ]
    assert figure._repr_png_()


def test_confusion_filters_and_feature_maps(trained, digits):
    model = trained[0]
    result = model.evaluate(digits.test)
    assert sum(int(text.get_text()) for text in timl.plot.confusion(result).axes[0].texts) == 359
    assert [axes.images[0].get_array().shape for axes in timl.plot.filters(model).axes] == [(3, 3)] * 6
    assert [
        axes.images[0].get_array().shape
        for axes in timl.plot.feature_maps(model, digits.test.images[0], "maxpool1", count=2).axes
    ] == [(3, 3)] * 2
    with refuses("cannot show layer 'dense1'"):
        timl.plot.filters(model, "dense1")
    assert "&lt;0&gt;" in dataclasses.replace(result, class_names=[f"<{n}>" for n in range(10)])._repr_html_()


def test_the_confusion_of_very_many_classes_shares_cells():
    labels = np.arange(21_000)
    result = timl.Evaluation(len(labels), 0.0, 0.0, 1, 0.0, list(map(str, labels)), labels, labels[::-1])
    np.testing.assert_allclose(timl.plot.confusion(result).axes[0].images[0].get_array(), np.eye(256)[::-1], atol=0.02)
