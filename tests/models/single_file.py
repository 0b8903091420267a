"""The tiny model's tensors under the names that a single-file checkpoint has."""

import re

VAE = "first_stage_model."

# For two levels with one layer each, and attention on the lower one.
_UNET = {
    r"^time_embedding.linear_1": "time_embed.0",
    r"^time_embedding.linear_2": "time_embed.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).conv1": r"\1.in_layers.2",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"(resnets.\d).conv2": r"\1.out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"down_blocks.0.resnets.0": "input_blocks.1.0",
    r"down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"down_blocks.1.resnets.0": "input_blocks.3.0",
    r"down_blocks.1.attentions.0": "input_blocks.3.1",
    r"mid_block.resnets.0": "middle_block.0",
    r"mid_block.attentions.0": "middle_block.1",
    r"mid_block.resnets.1": "middle_block.2",
    r"up_blocks.0.resnets.(\d)": r"output_blocks.\1.0",
    r"up_blocks.0.attentions.(\d)": r"output_blocks.\1.1",
    r"up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"up_blocks.1.resnets.0": "output_blocks.2.0",
    r"up_blocks.1.resnets.1": "output_blocks.3.0",
}
_VAE = {
    r"conv_norm_out": "norm_out",
    r"down_blocks.(\d).resnets": r"down.\1.block",
    r"down_blocks.0.downsamplers.0": "down.0.downsample",
    r"up_blocks.0.resnets": "up.1.block",
    r"up_blocks.1.resnets": "up.0.block",
    r"up_blocks.0.upsamplers.0": "up.1.upsample",
    r"mid_block.resnets.0": "mid.block_1",
    r"mid_block.resnets.1": "mid.block_2",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_([qkv])\.": r"\1.",
    r"to_out.0": "proj_out",
}


def original_layout(pipe):
    tensors = {}
    for prefix, network, rules in [
        ("model.diffusion_model.", pipe.unet, _UNET),
        (VAE, pipe.vae, _VAE),
        ("cond_stage_model.transformer.text_model.", pipe.text_encoder, {}),
    ]:
        for name, tensor in network.state_dict().items():
            for pattern, replacement in rules.items():
                name = re.sub(pattern, replacement, name)
            # The original VAE's attention is made of convolutions.
            is_convolution = "attn_1" in name and tensor.ndim == 2
            tensors[prefix + name] = tensor[..., None, None] if is_convolution else tensor
    return tensors
