"""Families that would fail before the probe could say why. Their tiny configs let the sweep show the refusal."""

from ringspan_patches.model.family import Family, register_family

register_family(
    Family(
        model_types=["blt"],
        refusal="runs three stacks of layers, two on bytes and one on patches of them",
        tiny_config={
            "encoder_hash_byte_group_vocab": 128,
            **{part: {"hidden_size_global": 64} for part in ("encoder_config", "decoder_config")},
        },
    )
)
register_family(
    Family(
        model_types=["idefics"], refusal="runs its vision encoder inside its decoder, whose layers attend to the images"
    )
)
register_family(
    Family(
        model_types=["molmo2", "molmo3"],
        refusal="hands its decoder a finished mask, which must be a tensor",
        tiny_config={
            "vision_config": {"image_size": [56, 56], "num_position_embeddings": 16},
            "adapter_config": {"vision_feature_layer": [1, 0], "num_key_value_heads": 4, "text_hidden_size": 64},
        },
    )
)
register_family(
    Family(
        model_types=["reformer"],
        refusal="sorts the row into buckets, and never calls transformers' attention interface",
        tiny_config={"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [5, 9]},
    )
)
