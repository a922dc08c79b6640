"""A transformers Llama in llama.cpp, through the C API that llama-cpp-python exposes."""

import tempfile
from pathlib import Path

import numpy
import torch
import transformers
from torch import Tensor

_CONTEXT = 256


class LlamaCpp:
    def __init__(self, model: transformers.PreTrainedModel, quantization: str) -> None:
        import llama_cpp

        self.api, self.vocabulary = llama_cpp, model.config.vocab_size
        self.silence = llama_cpp.llama_log_callback(lambda *_: None)  # It must stay alive.
        llama_cpp.llama_log_set(self.silence, None)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.gguf")
            _write_gguf(model, quantization, file)
            loaded = llama_cpp.llama_model_load_from_file(
                bytes(file), llama_cpp.llama_model_default_params()
            )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = _CONTEXT
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.context = llama_cpp.llama_init_from_model(loaded, options)
        self.batch = llama_cpp.llama_batch_init(_CONTEXT, 0, 1)

    def logits(self, tokens: Tensor) -> Tensor:
        return torch.tensor(self._decode(tokens.tolist(), 0, kept=len(tokens)))

    def read_prompt(self, tokens: Tensor) -> None:
        self._decode(tokens.tolist(), 0)

    def generate(self, first: Tensor, count: int) -> None:
        token = int(first)
        for position in range(count):
            token = int(self._decode([token], position).argmax())

    def _decode(self, tokens: list[int], position: int, kept: int = 1) -> numpy.ndarray:
        """The logits of the last `kept` tokens."""
        api, batch = self.api, self.batch
        if position == 0:
            api.llama_memory_clear(api.llama_get_memory(self.context), False)
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, position + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index >= len(tokens) - kept
        if status := api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        return numpy.ctypeslib.as_array(api.llama_get_logits(self.context), (kept, self.vocabulary))


def _write_gguf(model: transformers.PreTrainedModel, quantization: str, file: Path) -> None:
    """With every linear in one type, and with no tokenizer."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        is_linear = tensor.ndim == 2 and "embed" not in name
        kind = gguf.GGMLQuantizationType[quantization if is_linear else "F32"]
        stored = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
