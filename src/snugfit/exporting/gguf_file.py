"""Write a model as a GGUF file for llama.cpp and Ollama, and read its weights back for verification."""

import json
import math
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from snugfit.exporting.destination import GGUF_RECORD
from snugfit.exporting.gguf_metadata import add_description
from snugfit.exporting.gguf_tensors import head_size, must_be_f32, placements
from snugfit.exporting.gguf_vocabulary import add_vocabulary
from snugfit.exporting.merging import TrainedModel
from snugfit.exporting.replacing import with_parameters
from snugfit.exporting.rounding import rounded_to
from snugfit.model.families import family_of
from snugfit.model.weights.lazy_tensors import Checkpoint, LazyTensor, checked_cast

DIRECT_TYPES = ("f32", "bf16", "f16", "q8_0")
_Type = gguf.GGMLQuantizationType
_16_BITS = {_Type.F16: torch.float16, _Type.BF16: torch.bfloat16}


class GgufFile:
    """A GGUF file that is ready to be written. The constructor checks that the model can be stored as GGUF.

    Weights are converted only when `write` is called. The file holds only the text model, without any vision or audio
    encoders, and without the layers that draft tokens for speculative decoding.
    """

    def __init__(self, trained: TrainedModel, dtype: str, record: dict[str, Any]) -> None:
        changed = trained.changed_parameters()
        self.config, _ = with_parameters(trained, changed)
        config, family = self.config.get_text_config(), family_of(self.config)
        tied = trained.layout.ties if self.config.tie_word_embeddings else {}
        weights = {name: tensor for name, tensor in (trained.weights | changed).items() if name not in tied}
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        self._placements = placements(shapes, config, str(family.gguf_architecture), family.norm_offset)

        # A tensor's blocks are written one after another, so each parameter is rearranged only once.
        rearranged = lru_cache(maxsize=1)(lambda name: self._placements[name].to_gguf(weights[name].whole()))
        self._tensors: Checkpoint = {}
        for name, placement in self._placements.items():
            for piece, shape in placement.pieces.items():
                rows = partial(lambda name, piece, rows: rearranged(name)[piece][rows], name, piece)
                self._tensors[piece] = (
                    weights[name] if placement.is_unchanged else LazyTensor(shape, torch.float32, rows)
                )
        if (rope := config.rope_parameters).get("rope_type") == "llama3":
            # llama.cpp wants the factor by which each unscaled frequency is divided.
            plain = rope["rope_theta"] ** -(torch.arange(0, head_size(config), 2) / head_size(config))
            self._tensors["rope_freqs.weight"] = LazyTensor.of(plain / trained.model.get_decoder().rotary_emb.inv_freq)

        self._writer = writer = gguf.GGUFWriter(None, str(family.gguf_architecture))
        writer.add_string(GGUF_RECORD, json.dumps(record))
        writer.add_name(record["base_model"].rpartition("/")[2])
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_description(writer, config)
        add_vocabulary(writer, trained.renderer, config.vocab_size, trained.stop_ids)

        self.parameters, self.nbytes, wanted = 0, 0, getattr(_Type, dtype.upper())
        self._types = {name: _type_of(name, tensor.shape, wanted) for name, tensor in self._tensors.items()}
        for name, tensor in self._tensors.items():
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, self._types[name]))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, self._types[name])
            self.parameters, self.nbytes = self.parameters + math.prod(tensor.shape), self.nbytes + size

    def write(self, path: Path) -> None:
        """Write the header, the metadata and then each tensor, converting one block of rows at a time."""
        writer = self._writer
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            # The data is written here, because the library's own method needs each tensor whole in memory.
            (file,) = writer.fout or []
            for name, tensor in self._tensors.items():
                writer.write_padding(file, file.tell())
                if dtype := _16_BITS.get(self._types[name]):
                    for block in rounded_to(dtype, name, tensor).blocks():
                        file.write(checked_cast(name, block, dtype).contiguous().view(torch.uint8).numpy().data)
                else:
                    # A 16-bit base lies anywhere between q8_0's values, so rounding to the nearest favours none.
                    for block in tensor.blocks():
                        file.write(gguf.quantize(block.float().numpy(), self._types[name]).tobytes())
            writer.write_padding(file, file.tell())
        finally:
            writer.close()

    def read_back(self, path: Path) -> Checkpoint:
        """Return the weights in this file, or in a quantized copy of it, under transformers' names."""
        stored = {}
        for tensor in gguf.GGUFReader(path).tensors:
            shape = tuple(int(size) for size in reversed(tensor.shape))
            rows: Callable[[slice], torch.Tensor] = partial(_read, path, tensor.data_offset, shape, tensor.tensor_type)
            stored[tensor.name] = LazyTensor(shape, torch.float32, rows)

        @lru_cache(maxsize=1)
        def restored(name: str) -> torch.Tensor:
            return self._placements[name].from_gguf([stored[piece].whole() for piece in self._placements[name].pieces])

        return {
            name: stored[next(iter(placement.pieces))]
            if placement.is_unchanged
            else LazyTensor(placement.shape, torch.float32, partial(lambda name, rows: restored(name)[rows], name))
            for name, placement in self._placements.items()
            if placement.pieces.keys() <= stored.keys()
        }


def _type_of(name: str, shape: tuple[int, ...], wanted: Any) -> Any:
    """Return the GGML type to store a tensor in, which is normally `wanted`.

    It is f32 where llama.cpp requires that, and f16 if the length of a row is not a multiple of the block size of
    `wanted`.
    """
    if must_be_f32(name, shape):
        return _Type.F32
    return _Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _read(path: Path, offset: int, shape: tuple[int, ...], kind: Any, rows: slice) -> torch.Tensor:
    """Read and dequantize some rows of one tensor in a GGUF file."""
    start, stop, _ = rows.indices(shape[0])
    row_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind)) // shape[0]
    data = np.fromfile(path, np.uint8, (stop - start) * row_bytes, offset=offset + start * row_bytes)
    return torch.from_numpy(gguf.dequantize(data.reshape(-1, row_bytes), kind)).reshape(-1, *shape[1:])
