"""Models of the ai.onnx.ml domain, as scikit-learn's converter writes them: their ZipMap, and their classes."""

import onnx
import onnx_ir as ir

from onnxce.findings import note
from onnxce.graph.builder import is_standard, operand
from onnxce.graph.host import origin, upstream

ClassLabels = list[int] | list[str]
Spellings = dict[str, dict[str, str]]

ZIPPED = "onnxce.zipped"  # In a graph's `meta`, which a clone keeps: the classes of each output that was a ZipMap's.

_DOMAIN = "ai.onnx.ml"
_LABEL_OUTPUTS = ("label", "output_label", "predicted_label", "prediction")
_CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")


def unzip(graph: onnx.GraphProto) -> dict[str, ClassLabels]:
    """Let each ZipMap pass its matrix on, since onnx-ir cannot read a list of dictionaries. Returns their classes."""
    found = {}
    for node in (node for node in graph.node if (node.domain, node.op_type) == (_DOMAIN, "ZipMap")):
        found[node.output[0]] = classes = _stated(node)
        node.domain, node.op_type = "", "Identity"
        del node.attribute[:]
        for value in (value for value in (*graph.output, *graph.value_info) if value.name == node.output[0]):
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(classes)]))
    return found


def note_if_unzipped(model: ir.Model) -> None:
    """Before a changed model is handed to its user."""
    for name in model.graph.meta.get(ZIPPED, ()):
        note("zipmap", f"the output {name!r} is now a matrix, not a ZipMap's list of dictionaries")


def is_classical(model: ir.Model) -> bool:
    return bool(model.graph.meta.get(ZIPPED)) or any(node.domain == _DOMAIN for node in model.graph)


def class_labels(model: ir.Model) -> ClassLabels | None:
    """What the columns of the scores stand for. An ensemble's members may number them anew, so its own label leads."""
    makers = [origin(model, value, (*_CLASSIFIERS, "ArrayFeatureExtractor")) for value in _label_outputs(model)]
    classifiers = [node for node in model.graph if node.op_type in _CLASSIFIERS]
    found = [
        *map(_of_node, filter(None, makers)),
        *model.graph.meta.get(ZIPPED, {}).values(),
        *map(_of_node, classifiers if len(classifiers) == 1 else ()),
    ]
    return next(filter(None, found), None)


def own_label(model: ir.Model, scores: ir.Value) -> ir.Value | None:
    """The output that holds the model's own answer, unless that only names the top score's class."""
    has_classes = class_labels(model) is not None
    found = [each for each in _label_outputs(model) if has_classes or str(each.name).lower() in _LABEL_OUTPUTS]
    if len(found) != 1 or len(found[0].shape or ()) > 2 or len(scores.shape or ()) > 2:
        return None
    before_scores = upstream([scores])
    for maker in (value.producer() for value in upstream(found) - before_scores):
        source = (origin(model, operand(maker), ["Softmax"]) or maker) if is_standard(maker, "ArgMax") else None
        if source is not None and operand(source) in before_scores:
            return None
    return found[0]


def spaced_categories(model: ir.Model) -> Spellings:
    """For each input, the categories that have spaces around them, by their bare text.

    A model that was trained on ", "-parted CSV knows " Private", and would take "Private" for a new category.
    """
    found: dict[str, set[str]] = {}
    for node in (node for node in model.graph if node.domain == _DOMAIN):
        for key in (key for key in ("cats_strings", "keys_strings") if key in node.attributes):
            for name in (str(value.name) for value in upstream([operand(node)]) if value.is_graph_input()):
                found.setdefault(name, set()).update(node.attributes.get_strings(key, ()))
    return {
        name: {each.strip(): each for each in sorted(known) if each.strip() not in known}
        for name, known in found.items()
    }


def _label_outputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.outputs if value.dtype is not None and not value.dtype.is_floating_point()]


def _of_node(node: ir.Node) -> ClassLabels:
    if node.op_type in _CLASSIFIERS:
        return _stated(ir.serde.serialize_node(node))
    table = ir.convenience.get_const_tensor(operand(node))
    if table is None:
        return []
    if table.dtype == ir.DataType.STRING:
        return [each.decode(errors="replace") for each in table.numpy().ravel().tolist()]
    return [int(each) for each in table.numpy().ravel()]


def _stated(node: onnx.NodeProto) -> ClassLabels:
    for attribute in node.attribute:
        if attribute.name.startswith("classlabels_") and (attribute.ints or attribute.strings):
            return list(attribute.ints) or [each.decode(errors="replace") for each in attribute.strings]
    return []
