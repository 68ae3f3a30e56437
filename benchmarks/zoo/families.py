"""One small member of each of many families of timm and transformers, with seeded weights and inputs.

A quarter of the families are *set aside*, by a hash of their names. They show how texelc does on models that nobody
has fitted it to, so never profile or debug one: report them apart. The table itself needs no PyTorch.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["timm", "text", "encoder-decoder", "picture", "audio"]

_TIMM = """
    beit:beit_base_patch16_224 botnet:botnet26t_256 cait:cait_xxs24_224 coat:coat_lite_tiny coatnet:coatnet_pico_rw_224
    convit:convit_tiny convmixer:convmixer_768_32 convnext:convnext_atto convnextv2:convnextv2_atto
    crossvit:crossvit_tiny_240 cspnet:cs3darknet_s davit:davit_tiny deit:deit_tiny_distilled_patch16_224
    densenet:densenet121 dla:dla46_c dpn:dpn48b edgenext:edgenext_xx_small efficientformer:efficientformer_l1
    efficientformerv2:efficientformerv2_s0 efficientnet:efficientnet_b0 efficientnetv2:efficientnetv2_rw_t
    efficientvit-mit:efficientvit_b0 efficientvit-msra:efficientvit_m0 eva:eva02_tiny_patch14_224
    fasternet:fasternet_t0 fastvit:fastvit_t8 focalnet:focalnet_tiny_srf gcvit:gcvit_xxtiny gernet:gernet_s
    ghostnet:ghostnet_050 gmlp:gmlp_ti16_224 halonet:halonet26t hardcorenas:hardcorenas_a hgnet:hgnetv2_b0
    hiera:hiera_tiny_224 hrnet:hrnet_w18_small inception-next:inception_next_atto
    inception-resnet:inception_resnet_v2 inception-v3:inception_v3 inception-v4:inception_v4
    lambda-resnet:lambda_resnet26t lcnet:lcnet_050 levit:levit_128s mambaout:mambaout_femto maxvit:maxvit_pico_rw_256
    metaformer:caformer_s18 mixer:mixer_s32_224 mixnet:mixnet_s mnasnet:mnasnet_050 mobilenetv2:mobilenetv2_050
    mobilenetv3:mobilenetv3_small_050 mobilenetv4:mobilenetv4_conv_small mobileone:mobileone_s0
    mobilevit:mobilevit_xxs mobilevitv2:mobilevitv2_050 mvitv2:mvitv2_tiny nest:nest_tiny nextvit:nextvit_small
    nfnet:nf_regnet_b0 pit:pit_ti_224 poolformer:poolformer_s12 pvt-v2:pvt_v2_b0 rdnet:rdnet_tiny regnet:regnety_002
    repghost:repghostnet_050 repvgg:repvgg_a0 repvit:repvit_m0_9 res2net:res2net50_14w_8s resmlp:resmlp_12_224
    resnest:resnest14d resnet:resnet18 resnetv2:resnetv2_18 resnext:resnext26ts rexnet:rexnet_100
    selecsls:selecsls42 senet:legacy_seresnet18 sequencer:sequencer2d_s shvit:shvit_s1 sknet:skresnet18
    starnet:starnet_s1 swiftformer:swiftformer_xs swin:swin_tiny_patch4_window7_224 swinv2:swinv2_tiny_window8_256
    tiny-vit:tiny_vit_5m_224 tnt:tnt_s_patch16_224 tresnet:tresnet_m twins:twins_svt_small vgg:vgg11_bn
    visformer:visformer_tiny vit:vit_tiny_patch16_224 vit-hybrid:vit_tiny_r_s16_p8_224
    vit-relpos:vit_relpos_small_patch16_224 volo:volo_d1_224 vovnet:ese_vovnet19b_slim xception:xception41
    xcit:xcit_nano_12_p16_224
"""
"""Each word is a family, and the name that timm has for its member."""

_TRANSFORMERS: dict[Kind, str] = {
    "text": """
        albert bert biogpt bloom codegen cohere convbert deberta deberta-v2 distilbert electra ernie esm falcon gemma
        gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gptj granite layoutlm llama longformer megatron-bert mistral
        mobilebert modernbert mpnet mpt olmo olmo2 opt persimmon phi phi3 qwen2 qwen3 rembert roberta roformer
        stablelm starcoder2 xglm xlm-roberta
    """,
    "encoder-decoder": "bart blenderbot m2m_100 marian mbart mt5 pegasus t5",
    "picture": "clip_vision_model dinov2 siglip_vision_model vit_msn yolos",
    "audio": "data2vec-audio hubert sew unispeech wav2vec2 wavlm",
}
"""These are transformers' model types, by the inputs that they take."""

WIDTH, HEADS, LAYERS, VOCABULARY = 256, 4, 2, 2000
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model"), WIDTH),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 4 * WIDTH),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), HEADS),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"), LAYERS),
    "num_key_value_heads": HEADS // 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "use_cache": False,
}
"""A transformers model gets each of these settings that its configuration has."""
_SETTINGS: dict[str, dict[str, Any]] = {
    "blenderbot": {"max_position_embeddings": 512},
    "esm": {"position_embedding_type": "rotary"},
    "longformer": {"attention_window": 16},
    "opt": {"word_embed_proj_dim": WIDTH},
    "yolos": {"image_size": [224, 224]},
}


@dataclass(frozen=True)
class Family:
    name: str
    kind: Kind
    member: str
    """This is timm's name for the model, or transformers' model type."""
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        """This is a hash of the name. In its order, the first few families are a fair sample."""
        return int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:8])

    @property
    def is_set_aside(self) -> bool:
        return self.rank % 4 == 0

    def build(self) -> Any:
        """Returns the module, in eval mode. It takes `inputs` by keyword, and `output_of` picks from its result."""
        import torch

        from zoo.torch_models import calibrate

        torch.manual_seed(self.rank % 2**32)
        module = self._create().eval()
        with torch.no_grad():
            _vary_constant_parameters(module)
            calibrate(module, **self.inputs(module, seed=1))
        return module

    def _create(self) -> Any:
        if self.kind == "timm":
            import timm

            return timm.create_model(self.member, **self.settings)
        from transformers import AutoConfig, AutoModel

        default = AutoConfig.for_model(self.member)
        small = {name: value for name, value in _SMALL.items() if hasattr(default, name)}
        return AutoModel.from_config(AutoConfig.for_model(self.member, **small | dict(self.settings)))

    def inputs(self, module: Any, batch: int = 1, length: int = 64, seed: int = 0) -> dict[str, Any]:
        """Returns seeded inputs. `length` counts tokens, or frames of audio. A picture has the model's own size."""
        import torch

        random = torch.Generator().manual_seed(seed)
        if self.kind == "timm":
            return {"x": torch.randn(batch, *module.pretrained_cfg["input_size"], generator=random)}
        if self.kind == "picture":
            size = module.config.image_size
            sides = (size, size) if isinstance(size, int) else size
            return {"pixel_values": torch.randn(batch, 3, *sides, generator=random)}
        if self.kind == "audio":
            return {"input_values": torch.randn(batch, 320 * length + 80, generator=random)}
        # Each row but the first ends in padding.
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None] % length).long()
        inputs = {
            "input_ids": torch.randint(5, VOCABULARY, mask.shape, generator=random) * mask,
            "attention_mask": mask,
        }
        if self.kind == "encoder-decoder":
            inputs["decoder_input_ids"] = torch.randint(5, VOCABULARY, (batch, length // 2 + 1), generator=random)
        return inputs

    def output_of(self, result: Any) -> Any:
        """Returns the logits or the last hidden states in a module's result."""
        return result if self.kind == "timm" else result.last_hidden_state

    def positional(self, module: Any, names: Sequence[str]) -> Any:
        """Returns a module that takes the inputs of these names in order, and returns one tensor."""
        import torch

        family = self

        class Positional(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = module

            def forward(self, *inputs: Any) -> Any:
                return family.output_of(self.model(**dict(zip(names, inputs, strict=True))))

        return Positional().eval()


def _vary_constant_parameters(module: Any) -> None:
    """Scales start as all ones or zeros, and biases as zeros, which would hide a wrong index or a whole branch."""
    for name, parameter in module.named_parameters():
        if parameter.numel() > 1 and parameter.min() == parameter.max():
            first = parameter.flatten()[0].item()
            if "bias" in name or parameter.squeeze().ndim > 1:
                parameter.normal_(first, 0.02)
            else:
                parameter.uniform_(0.5, 1.5).mul_(max(first, 0.2))


def _table() -> list[Family]:
    pairs = (word.split(":") for word in _TIMM.split())
    families = [Family(f"timm/{name}", "timm", member) for name, member in pairs]
    for kind, members in _TRANSFORMERS.items():
        families += [Family(f"transformers/{each}", kind, each, _SETTINGS.get(each, {})) for each in members.split()]
    return sorted(families, key=lambda family: family.rank)


FAMILIES = {family.name: family for family in _table()}
"""These are all the families, in the order of their `rank`."""
OPEN = [family for family in FAMILIES.values() if not family.is_set_aside]
SET_ASIDE = [family for family in FAMILIES.values() if family.is_set_aside]
