"""Language models that are not one stack of layers over the tokens. They run as any other module does."""

from ringspan_patches.model.family import Family, register_family

# Three stacks, two on bytes and one on patches of them.
register_family(
    Family(
        model_types=["blt"],
        is_decoder=False,
        tiny_config={
            "encoder_hash_byte_group_vocab": 128,
            **{part: {"hidden_size_global": 64} for part in ("encoder_config", "decoder_config")},
        },
    )
)
# The vision encoder is inside the decoder, whose layers attend to the images.
register_family(Family(model_types=["idefics"], is_decoder=False))
# The projector of the images calls attention with the decoder's config.
register_family(Family(model_types=["kosmos-2"], is_decoder=False))
# The decoder is handed a finished mask.
register_family(
    Family(
        model_types=["molmo2", "molmo3"],
        is_decoder=False,
        tiny_config={
            "vision_config": {"image_size": [56, 56], "num_position_embeddings": 16},
            "adapter_config": {"vision_feature_layer": [1, 0], "num_key_value_heads": 4, "text_hidden_size": 64},
        },
    )
)
register_family(
    Family(
        model_types=["reformer"],
        refusal="runs its own backward through reversible layers",
        tiny_config={"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [5, 9]},
    )
)
