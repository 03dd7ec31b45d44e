"""A forward of any module that is no transformers decoder. `ringspan.modules` picks where its tensors are sharded."""
