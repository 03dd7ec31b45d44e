"""`ringspan eval`: it measures how well a model uses a long context.

A *subject* is a model with its tokenized inputs. Each document and each needle's prompt takes one forward.

    command                 starting the ranks
    job                     all that is read and checked before any weights are
    documents, needles      the sequences
    models                  a model's config and tokenizer, and its weights on the mesh
    measure                 what every rank runs
    report                  the figures and their caveats, as JSON
    table, plot, output     the same as text and as a picture, and the files
"""
