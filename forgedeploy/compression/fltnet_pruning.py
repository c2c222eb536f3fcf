"""Channel pruning of FLTNet: each feature map keeps its largest-norm channels, and attention keeps whole heads."""

from dataclasses import replace

import torch
from torch import Tensor

from forgedeploy.models.fltnet import FltNet

_CHANNEL_ALIGNMENT = 32


def _scale_width(width: int, factor: float, alignment: int) -> int:
    """Return `width` × `factor`, rounded to a positive multiple of `alignment` with a downward bias."""
    return max(1, int(width * factor / alignment + 0.25)) * alignment


@torch.no_grad()
def prune_channels(network: FltNet, target_ratio: float) -> FltNet:
    """Return a new network with about `target_ratio` of the parameters and MACs of `network`."""
    state_dict, config = network.state_dict(), network.config
    head_dim = config.widths[-1] // config.heads if network.transformer else 1
    widths = [
        _scale_width(width, target_ratio**0.5, min(_CHANNEL_ALIGNMENT, max(1, width // 4))) for width in config.widths
    ]
    widths[-1] = _scale_width(widths[-1], 1, head_dim)
    pruned = FltNet(replace(config, widths=tuple(widths), heads=widths[-1] // head_dim if network.transformer else 1))

    def select_top_channels(weight: Tensor, count: int) -> Tensor:
        return weight.reshape(len(weight), -1).norm(dim=1).topk(count).indices.sort().values

    retained_indices: dict[str, tuple[Tensor, Tensor | None]] = {}
    input_indices, skip_indices = torch.arange(3), []
    for stage, width in enumerate(widths, 1):
        skip_indices.append(select_top_channels(state_dict[f"conv{stage}.weight"], width))
        retained_indices[f"conv{stage}"], input_indices = (skip_indices[-1], input_indices), skip_indices[-1]
    if network.transformer:
        residual_indices = select_top_channels(state_dict["transformer.embed.weight"], widths[-1])
        retained_indices["transformer.embed"], input_indices = (residual_indices, input_indices), residual_indices
        state_dict["transformer.position"] = state_dict["transformer.position"][..., residual_indices]
        for block in ("transformer.blocks.0", "transformer.blocks.1"):
            head_indices = select_top_channels(
                state_dict[f"{block}.attn.proj.weight"].T.unflatten(0, (config.heads, -1)), pruned.config.heads
            )
            attention_indices = (head_indices[:, None] * head_dim + torch.arange(head_dim)).flatten()
            hidden_indices = select_top_channels(state_dict[f"{block}.mlp.fc2.weight"].T, 4 * widths[-1])
            table_key = f"{block}.attn.relative_position_bias_table"
            state_dict[table_key] = state_dict[table_key][:, head_indices]
            retained_indices |= {
                f"{block}.norm1": (residual_indices, None),
                f"{block}.attn.qkv": (
                    torch.cat(
                        [attention_indices + projection_index * config.widths[-1] for projection_index in range(3)]
                    ),
                    residual_indices,
                ),
                f"{block}.attn.proj": (residual_indices, attention_indices),
                f"{block}.norm2": (residual_indices, None),
                f"{block}.mlp.fc1": (hidden_indices, residual_indices),
                f"{block}.mlp.fc2": (residual_indices, hidden_indices),
            }
    for stage, (skip_channels, skip_width) in enumerate(zip(skip_indices[::-1], config.widths[::-1], strict=True)):
        output_indices = select_top_channels(state_dict[f"decoder.{stage}.norm.weight"], len(skip_channels))
        offset = state_dict[f"decoder.{stage}.conv.weight"].shape[1] - skip_width
        retained_indices |= {
            f"decoder.{stage}.conv": (output_indices, torch.cat([input_indices, skip_channels + offset])),
            f"decoder.{stage}.norm": (output_indices, None),
        }
        input_indices = output_indices
    retained_indices["head"] = torch.arange(1), input_indices
    for name, value in state_dict.items():
        if value.ndim and (indices := retained_indices.get(name.rpartition(".")[0])):
            state_dict[name] = value[indices[0]] if value.ndim == 1 else value[indices[0]][:, indices[1]]
    pruned.load_state_dict(state_dict)
    return pruned.to(network.head.weight.device).eval()
