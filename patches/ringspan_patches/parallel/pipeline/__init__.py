"""Pipeline parallelism: each rank holds some of the layers, and micro-batches pass from stage to stage.

step.py          what users call: a step over micro-batches, and its loss
microbatches.py  splits the batch
router_loss.py   splits a mixture of experts' balance loss, which is no sum over micro-batches
stage.py         cuts the model down to one stage's layers
schedule.py      makes the stages agree on a step, and runs it on torch's 1F1B schedule
timed_stage.py   tells a stage's work from its waits
"""
