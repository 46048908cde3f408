"""Tiny random checkpoints, saved the way real ones are."""

import string

import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

_SMALL = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = _SMALL | {"image_size": 32, "patch_size": 8}
_LETTERS = ["<s>", "</s>", "<unk>", *string.ascii_lowercase, *string.digits, " ", ","]
_TEXT = _SMALL | {
    "vocab_size": len(_LETTERS),
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}


def _tokenizer():
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(_LETTERS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="</s>", unk_token="<unk>")


def _save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def clip(folder, seed=0):
    torch.manual_seed(seed)
    model = hf.CLIPModel(hf.CLIPConfig(text_config=_TEXT, vision_config=_VISION, projection_dim=24))
    processor = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return _save(folder, model, processor, _tokenizer())


def siglip(folder):
    torch.manual_seed(0)
    model = hf.SiglipModel(hf.SiglipConfig(text_config=_TEXT, vision_config=_VISION))
    return _save(folder, model, hf.SiglipImageProcessorPil(size={"height": 32, "width": 32}), _tokenizer())


def resnet(folder):
    torch.manual_seed(0)
    labels = dict(enumerate(["red", "green", "blue"]))
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], id2label=labels)
    return _save(
        folder, hf.ResNetForImageClassification(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    )


def vit(folder):
    torch.manual_seed(0)
    model = hf.ViTForImageClassification(hf.ViTConfig(**_VISION, num_labels=5))
    return _save(folder, model, hf.ViTImageProcessorPil(size={"height": 32, "width": 32}))


def dinov2(folder):
    torch.manual_seed(0)
    processor = hf.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return _save(folder, hf.Dinov2Model(hf.Dinov2Config(**_VISION)), processor)


def naflex(folder):
    torch.manual_seed(0)
    model = hf.Siglip2Model(
        hf.Siglip2Config(text_config=_TEXT, vision_config=_SMALL | {"patch_size": 8, "num_patches": 16})
    )
    return _save(folder, model, hf.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=24), _tokenizer())
