"""DBRX, which keeps the weights of all experts of a layer in one matrix."""

from ringspan_patches.model.family import Family, register_family
from ringspan_patches.model.layers import StackedExperts

register_family(Family(model_types=["dbrx"], layers={"DbrxExperts": StackedExperts(is_flattened=True)}))
