"""Stock diffusers pipelines of each family that `model.pretrained` takes, with small random weights."""

import string

import diffusers
import torch
import transformers

from tests.support import write_t5

_SMALL = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_NO_EXTRAS = {"safety_checker": None, "feature_extractor": None}


def clip_parts():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=20)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    return tokenizer, transformers.CLIPTextConfig(vocab_size=54, max_position_embeddings=20, **shape, **ids)


def write_clip(folder):
    """A whole CLIP, with its vision half."""
    torch.manual_seed(0)
    tokenizer, text = clip_parts()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=text.to_dict(), vision_config=vision, projection_dim=8)
    transformers.CLIPModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 16}}')
    return folder


def vae(factor=2, scaling_factor=0.18215):
    levels = factor.bit_length()
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    return diffusers.AutoencoderKL(
        block_out_channels=[8] * levels, norm_num_groups=4, scaling_factor=scaling_factor, **blocks
    )


def _unconditional(_):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(sample_size=8, **_SMALL, **blocks)
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(variance_type="fixed_large"))


def _if_parts(folder, size, **unet):
    t5 = write_t5(folder.with_name(f"{folder.name}-t5"))
    unet = diffusers.UNet2DConditionModel(
        sample_size=size,
        out_channels=6,
        down_block_types=("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
        mid_block_type="UNetMidBlock2DSimpleCrossAttn",
        up_block_types=("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
        cross_attention_dim=8,
        encoder_hid_dim=16,
        attention_head_dim=8,
        addition_embed_type="text",
        addition_embed_type_num_heads=2,
        resnet_time_scale_shift="scale_shift",
        **_SMALL | unet,
    )
    scheduler = diffusers.DDPMScheduler(
        beta_schedule="squaredcos_cap_v2",
        variance_type="learned_range",
        thresholding=True,
        dynamic_thresholding_ratio=0.95,
        sample_max_value=1.5,
    )
    text = {"tokenizer": transformers.AutoTokenizer.from_pretrained(t5)}
    text["text_encoder"] = transformers.T5EncoderModel.from_pretrained(t5)
    return text | _NO_EXTRAS | {"unet": unet, "scheduler": scheduler, "watermarker": None}


def _if(folder):
    return diffusers.IFPipeline(**_if_parts(folder, 8, in_channels=3), requires_safety_checker=False)


def _if_upscaler(folder):
    parts = _if_parts(folder, 32, in_channels=6, class_embed_type="timestep")
    noising = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    return diffusers.IFSuperResolutionPipeline(**parts, image_noising_scheduler=noising, requires_safety_checker=False)


def _latent_parts(**unet):
    tokenizer, text = clip_parts()
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **_SMALL | unet,
    )
    return {"tokenizer": tokenizer, "text_encoder": transformers.CLIPTextModel(text), "unet": unet} | _NO_EXTRAS


_SD_BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}


def _stable_diffusion_1(_):
    scheduler = diffusers.PNDMScheduler(**_SD_BETAS, skip_prk_steps=True)
    parts = _latent_parts(sample_size=4)
    return diffusers.StableDiffusionPipeline(vae=vae(), scheduler=scheduler, requires_safety_checker=False, **parts)


def _stable_diffusion_2(_):
    scheduler = diffusers.EulerDiscreteScheduler(**_SD_BETAS, prediction_type="v_prediction")
    parts = _latent_parts(sample_size=4, use_linear_projection=True)
    return diffusers.StableDiffusionPipeline(vae=vae(), scheduler=scheduler, requires_safety_checker=False, **parts)


def _x4(_):
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.0001, "beta_end": 0.02}
    return diffusers.StableDiffusionUpscalePipeline(
        vae=vae(4, 0.08333),
        scheduler=diffusers.DDIMScheduler(**betas, prediction_type="v_prediction", clip_sample=False, steps_offset=1),
        low_res_scheduler=diffusers.DDPMScheduler(**betas | {"beta_end": 0.03}),
        **_latent_parts(sample_size=8, in_channels=7, num_class_embeds=1000),
    )


FAMILIES = {
    "ddpm": _unconditional,
    "if": _if,
    "if2": _if_upscaler,
    "sd1": _stable_diffusion_1,
    "sd2": _stable_diffusion_2,
    "x4": _x4,
}


def write_pipeline(family, folder):
    torch.manual_seed(0)
    FAMILIES[family](folder).save_pretrained(folder)
    return folder


def draw_with_diffusers(pipeline, seed, steps, prompt="a red dot", image=None, **options):
    """Returns the pipeline's image in [-1, 1], with its own defaults for all but the steps. `image` is in [-1, 1]."""
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    options |= {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
    if isinstance(pipeline, diffusers.DDPMPipeline):
        return pipeline(**options, output_type="pt").images * 2 - 1
    if hasattr(pipeline, "vae"):
        options |= {} if image is None else {"image": image / 2 + 0.5}
        return pipeline(prompt, **options, output_type="pt").images * 2 - 1
    options |= {} if image is None else {"image": image}
    return pipeline(prompt=prompt, clean_caption=False, **options, output_type="pt").images.clamp(-1, 1)
