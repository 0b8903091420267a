"""Stock pipelines of every family around tiny random networks, for tests of the plumbing."""

import diffusers as d
import torch
import transformers as t

from sentinel_testbed.shipped import CLEAN_MODEL

WIDTH = 16


def tokenizer():
    return t.AutoTokenizer.from_pretrained(CLEAN_MODEL / "tokenizer", model_max_length=16)


def clip(kind=t.CLIPTextModel):
    words = tokenizer()
    config = t.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=WIDTH,
        projection_dim=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=words.bos_token_id,
        eos_token_id=words.eos_token_id,
        pad_token_id=words.pad_token_id,
    )
    return kind(config).eval()


def vae(**settings):
    return d.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        sample_size=16,
        **settings,
    ).eval()


def unet(**settings):
    return d.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        attention_head_dim=2,
        **settings,
    ).eval()


def ddim(**settings):
    return d.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
        **settings,
    )


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def tiny_sd(prediction_type="epsilon", kind=d.StableDiffusionPipeline):
    torch.manual_seed(0)
    return quiet(
        kind(
            vae=vae(),
            text_encoder=clip(),
            tokenizer=tokenizer(),
            unet=unet(cross_attention_dim=WIDTH),
            scheduler=ddim(prediction_type=prediction_type),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    )


def tiny_sdxl():
    torch.manual_seed(0)
    return quiet(
        d.StableDiffusionXLPipeline(
            vae=vae(),
            text_encoder=clip(),
            text_encoder_2=clip(t.CLIPTextModelWithProjection),
            tokenizer=tokenizer(),
            tokenizer_2=tokenizer(),
            unet=unet(
                cross_attention_dim=2 * WIDTH,
                addition_embed_type="text_time",
                addition_time_embed_dim=4,
                projection_class_embeddings_input_dim=6 * 4 + WIDTH,
            ),
            scheduler=d.EulerDiscreteScheduler.from_config(ddim().config),
        )
    )


def tiny_sd3():
    torch.manual_seed(0)
    transformer = d.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=2 * WIDTH,
    )
    return quiet(
        d.StableDiffusion3Pipeline(
            transformer=transformer.eval(),
            scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0),
            vae=vae(shift_factor=0.0),
            text_encoder=clip(t.CLIPTextModelWithProjection),
            text_encoder_2=clip(t.CLIPTextModelWithProjection),
            text_encoder_3=None,
            tokenizer=tokenizer(),
            tokenizer_2=tokenizer(),
            tokenizer_3=None,
        )
    )


def tiny_flux():
    torch.manual_seed(0)
    transformer = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
    )
    t5 = t.T5Config(
        vocab_size=len(tokenizer()), d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    pipe = d.FluxPipeline(
        transformer=transformer.eval(),
        scheduler=d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae(shift_factor=0.0),
        text_encoder=clip(),
        text_encoder_2=t.T5EncoderModel(t5).eval(),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
    )
    pipe.default_sample_size = 8
    return quiet(pipe)


def tiny_ddpm(learned_variance=False):
    torch.manual_seed(0)
    network = d.UNet2DModel(
        sample_size=8,
        out_channels=6 if learned_variance else 3,
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        norm_num_groups=4,
    )
    variance = "learned_range" if learned_variance else "fixed_small"
    return quiet(d.DDPMPipeline(network.eval(), d.DDPMScheduler(variance_type=variance)))


def tiny_controlnet(pipe, kind=d.StableDiffusionControlNetPipeline):
    channels = (4,) * len(pipe.vae.config.block_out_channels)
    controlnet = d.ControlNetModel.from_unet(
        pipe.unet, conditioning_embedding_out_channels=channels, load_weights_from_unet=False
    )
    return quiet(kind(**pipe.components, controlnet=controlnet, requires_safety_checker=False))


def tiny_inpainting():
    """Its UNet has channels for the mask and the masked image."""
    pipe = tiny_sd(kind=d.StableDiffusionInpaintPipeline)
    pipe.unet = unet(cross_attention_dim=WIDTH, in_channels=9)
    return pipe


def tiny_refiner():
    parts = tiny_sdxl().components | {"text_encoder": None, "tokenizer": None}
    parts["unet"] = unet(
        cross_attention_dim=WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=5 * 4 + WIDTH,
    )
    return quiet(d.StableDiffusionXLImg2ImgPipeline(**parts, requires_aesthetics_score=True))


def load_ip_adapter(pipe):
    """Returns the arguments with which a guided call gives it an image."""
    width = pipe.unet.config.cross_attention_dim
    projection = {"proj.weight": torch.randn(4 * width, 8), "proj.bias": torch.zeros(4 * width)}
    projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    crossing = [name for name in pipe.unet.attn_processors if "attn2" in name]
    queries = [pipe.unet.get_submodule(name.replace("processor", "to_q")) for name in crossing]
    layers = {
        f"{2 * number + 1}.to_{each}_ip.weight": torch.randn(query.out_features, width)
        for number, query in enumerate(queries)
        for each in "kv"
    }
    pipe.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
    return {"ip_adapter_image_embeds": [torch.randn(2, 1, 8)]}
