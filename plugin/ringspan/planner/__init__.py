"""A job's memory and step time, computed from a model's shape. Each line uses only those above it, and `costs`.

shape                   the model's sizes
job                     what is trained, and a setup: one way to spread it over the GPUs
recurrences             the sizes of a hybrid model's recurrent layers
read_shape, trial       reading a shape from a transformers config, and finding out whether ringspan refuses the model
weights, work           the bytes of weights and optimizer state; the ring's work and traffic
activations, memory     the bytes of a layer's activations, and a step's peak
timing                  the seconds of a step
search                  the fastest setups that fit
unpacked                plain and dynamic data parallelism beside fixed rings, on sequences of uneven lengths
auto                    the option `memory`, which uses these estimates while a model trains
"""
