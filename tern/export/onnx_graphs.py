"""Traces an encoder into its two ONNX graphs, for a batch and for one item, and checks them in ONNX Runtime."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tern.errors import TernError
from tern.export.onnx_encoders import Example, OnnxEncoder

_OPSET = 20
_TOLERANCE = 1e-3
_INNER = "batch/"  # prefixes the names of the batch's graph, within the graph for one item


def write_graphs(encoder: OnnxEncoder, file: Path, batch_file: Path | None) -> float:
    """Write the graph for one item to `file`, and any for batches to `batch_file`. They share one file of weights.

    Returns the largest difference between their outputs and the model's, and refuses one that is too large.
    """
    import onnx

    examples = encoder.eval().examples()
    with _quiet_exporter(file.stem):
        program = _trace(encoder, examples[:2] if batch_file else examples[:1])
    program.save(file, external_data=True)  # ONNX Runtime memory-maps external weights rather than reading them
    model = onnx.load(file, load_external_data=False)
    if batch_file:
        onnx.save(model, batch_file)
    onnx.save(_for_one_item(model, list(examples[0].inputs)), file)

    with _quiet_exporter(file.stem):
        session = _open(file)
        outputs = [session.run(None, example.inputs) for example in examples]
        difference = _largest_difference(outputs, examples)
        if batch_file:
            outputs = _unbatched(*_open(batch_file).run(None, encoder.batch_of(examples)))
            difference = float(np.maximum(difference, _largest_difference(outputs, examples)))
    if not difference <= _TOLERANCE:  # also true of NaN
        raise TernError(
            f"The {file.stem} encoder cannot be exported to ONNX: its graph's vectors differ from the model's by "
            f"{difference:.2g}, where {_TOLERANCE} is allowed. Use the model through `tern.load`."
        )
    return difference


def _trace(encoder: OnnxEncoder, examples: Sequence[Example]) -> torch.onnx.ONNXProgram:
    """With one example, the graph takes batches of exactly one item."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    inputs = encoder.batch_of(examples)
    batch_axis = {0: "items"} if len(examples) > 1 else {}
    has_tokens = len(examples[0].expected) > 1
    program = torch.onnx.export(
        encoder,
        kwargs={name: torch.from_numpy(array) for name, array in inputs.items()},
        output_names=["vectors", "tokens", "token_counts"] if has_tokens else ["vectors"],
        dynamic_shapes={name: batch_axis | encoder.padded_axes.get(name, {}) for name in inputs},
        opset_version=_OPSET,
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # removes stack traces, which hold this machine's paths
    return program


def _for_one_item(batch_model: Any, names: Sequence[str]) -> Any:
    """The same network between new inputs, called `names`, and new outputs, which all lack the batch's axis.

    The batch's last input, which holds its items' lengths or sizes, is made from the shape of the one item.
    """
    from onnx import compose, helper, numpy_helper

    def without_batch_axis(value: Any, name: str) -> Any:
        tensor = value.type.tensor_type
        shape = [axis.dim_param or axis.dim_value for axis in tensor.shape.dim[1:]]
        return helper.make_tensor_value_info(name, tensor.elem_type, shape)

    model = compose.add_prefix(batch_model, _INNER)
    graph = model.graph
    *padded, sizes = graph.input
    inputs = dict(zip(names, padded, strict=True))
    outputs = dict(zip(("vector", "tokens"), graph.output, strict=False))

    before = [helper.make_node("Constant", [], ["first_axis"], value=numpy_helper.from_array(np.array([0], np.int64)))]
    before += [helper.make_node("Unsqueeze", [name, "first_axis"], [value.name]) for name, value in inputs.items()]
    if len(sizes.type.tensor_type.shape.dim) == 1:  # [items] of lengths
        before.append(helper.make_node("Shape", names[:1], [sizes.name], end=1))
    else:  # [items, 2] of heights and widths
        before.append(helper.make_node("Shape", names[:1], ["size"], end=2))
        before.append(helper.make_node("Unsqueeze", ["size", "first_axis"], [sizes.name]))
    after = [helper.make_node("Squeeze", [value.name, "first_axis"], [name]) for name, value in outputs.items()]

    graph.CopyFrom(
        helper.make_graph(
            [*before, *graph.node, *after],
            graph.name,
            [without_batch_axis(value, name) for name, value in inputs.items()],
            [without_batch_axis(value, name) for name, value in outputs.items()],
            graph.initializer,
            value_info=graph.value_info,
        )
    )
    return model


def _open(file: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal errors only
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _unbatched(vectors: np.ndarray, tokens: np.ndarray | None = None, counts: Sequence[int] = ()) -> list[list[Any]]:
    """A batch's outputs, as the graph for one item would give them for each."""
    if tokens is None:
        return [[vector] for vector in vectors]
    return [[vector, padded[:count]] for vector, padded, count in zip(vectors, tokens, counts, strict=True)]


def _largest_difference(outputs: Sequence[Sequence[np.ndarray]], examples: Sequence[Example]) -> float:
    differences = []
    for arrays, example in zip(outputs, examples, strict=True):
        for found, expected in zip(arrays, example.expected, strict=True):
            differences.append(abs(found - expected.numpy()).max() if found.shape == expected.shape else np.inf)
    return float(np.max(differences))


@contextmanager
def _quiet_exporter(encoder_name: str) -> Iterator[None]:
    """Hide the exporter's verbose logs and warnings, and turn its failure into one line."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # the exporter and the runtime each have many classes of error
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        cause = str(root).strip().partition("\n")[0][:300].removesuffix(".")
        raise TernError(
            f"The {encoder_name} encoder cannot be exported to ONNX ({type(root).__name__}: {cause}). "
            "Use the model through `tern.load`."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
