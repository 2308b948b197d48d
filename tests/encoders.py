"""Tiny random models that pool, saved by transformers and by sentence-transformers."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tiny
import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

from forerun import LLM
from forerun.engine.pooler import Pooler

SIZES = {
    "vocab_size": 200,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 320,
}
TEXTS = [*tiny.CORPUS, "The Otter!", "a", "Héron 東京", " ".join(tiny.CORPUS * 2)]
TOKENS = tiny.random_tokens(300, vocabulary=200)  # They fill more than a chunk of attention.
WORDS = sorted({word.strip(",") for line in tiny.CORPUS for word in line.split()})
LETTERS = list("abcdefghijklmnopqrstuvwxyz,!")


def word_pieces():
    marks = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = dict.fromkeys([*marks, *LETTERS, *(f"##{each}" for each in LETTERS), *WORDS[::2]])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocabulary, do_lower_case=True)


def unigram():
    marks = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = dict.fromkeys(["▁", *LETTERS, *(f"▁{word}" for word in WORDS[::2])])
    scored = [(each, 0.0) for each in marks] + [(p, -2 - i / 16) for i, p in enumerate(pieces)]
    backend = tokenizers.Tokenizer(models.Unigram(scored, 3))
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    roles = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), marks, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def make_encoder(folder, kind="bert", scores=False, **settings):
    settings |= {"type_vocab_size": 1} if kind != "bert" else {}
    config = transformers.AutoConfig.for_model(kind, num_labels=1, **SIZES | settings)
    auto = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    model = tiny.randomize(auto.from_config(config), 0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    (word_pieces() if kind == "bert" else unigram()).save_pretrained(folder)
    return folder


def with_modules(folder, mode, normalizes=True, **files):
    """Adds sentence-transformers' files as its version 2 wrote them, which most models have."""
    kinds = ["Transformer", "Pooling", "Normalize"][: 2 + normalizes]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" * bool(i)}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    pooling = {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    files |= {"modules": modules, "1_Pooling/config": pooling | {f"pooling_mode_{mode}": True}}
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def vectors(llm, texts, **options):
    results = llm.embed(texts, **options)
    return np.array([each.outputs.embedding for each in results], np.float32)


def rows_of(model, **options):
    rows, add = [], Pooler.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pooler, "add", lambda *given: rows.append(given[2].copy()) or add(*given))
        LLM(model, **options).embed(tiny.ids(TOKENS))
    return np.concatenate(rows)


def to_gguf(folder, path, pooling=gguf.PoolingType.MEAN):
    """Writes what llama.cpp's converter does, under the names that the gguf package gives."""
    config = json.loads((folder / "config.json").read_text())
    is_bert = config["model_type"] == "bert"
    unused = 0 if is_bert else 2
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"] - unused)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    if pooling:
        writer.add_pooling_type(pooling)
    add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_text()), is_bert)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        name = name.replace("classifier.", "classifier.out_proj.") if is_bert else name
        if "pooler" not in name:
            tensor = tensor[unused:] if "position_embeddings" in name else tensor
            tensor = tensor[0] if tensor.shape[0] == 1 < tensor.ndim else tensor
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer, definition, is_bert):
    stored, marks = definition["model"]["vocab"], len(definition["added_tokens"])
    if is_bert:
        tokens = sorted(stored, key=stored.get)
        tokens[marks:] = [t[2:] if t.startswith("##") else f"▁{t}" for t in tokens[marks:]]
    else:
        tokens, scores = zip(*stored, strict=True)
        writer.add_token_scores(scores)
    writer.add_tokenizer_model("bert" if is_bert else "t5")
    writer.add_token_list(tokens)
    writer.add_token_types([3] * marks + [1] * (len(tokens) - marks))
    writer.add_unk_token_id(1 if is_bert else 3)
    writer.add_bos_token_id(2 if is_bert else 0)
    writer.add_sep_token_id(3 if is_bert else 2)
