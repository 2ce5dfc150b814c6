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


def test_mistakes_show_the_worst_images_with_both_answers(trained, digits):
    result = trained[0].evaluate(digits.test)
    worst, (axes, _) = result.mistakes[0], timl.plot.mistakes(result, digits.test, count=2).axes
    assert axes.get_title() == f"{worst.prediction}\n(is {digits.test.labels[worst.index]})"
    np.testing.assert_allclose(axes.images[0].get_array(), digits.test.images[worst.index, 0] / 255, rtol=1e-6)
    with refuses("the Dataset that it scored"):
        timl.plot.mistakes(result, digits.train)


def test_masks_have_a_colour_a_class_and_white_for_none():
    labels = np.array([[[0, 1, 255]]], np.uint8)
    data = timl.data.Dataset(labels, labels, ["_rest", "$\\oops$"], ignore_label=255)
    figure = timl.plot.masks(data, np.array([[[[0, 0, 1]], [[1, 1, 0]]]]))
    true, predicted = (axes.images[0].get_array()[0].tolist() for axes in figure.axes[1:])
    assert (true[::2], predicted) == ([[0, 0, 0], [255, 255, 255]], [true[1], true[1], true[0]])
    assert tuple(text.get_text() for text in figure.legends[0].texts) == data.class_names and figure._repr_png_()
