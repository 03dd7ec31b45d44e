"""Indexed attention: a light *indexer* scores all earlier keys, and each query attends only to the best few.

    this rank's tokens -> narrow keys -> gathered ----.
                       -> narrow queries -------------+-> scores, a tile at a time -> top k -> selected keys
                       -> q, k, v ---------------------------------------------------------> the usual ring

layers     the interceptors, and the stand-ins for the functions of transformers that the layers call
indexing   one call of an indexer
deferred   the indexer's arithmetic, noted down once and run for each tile
chunked    for indexers that take other steps, and run on chunks of queries
selecting  attention to the selected keys
rows       each row as the plain indexer sees it, and this rank's queries in it
groups     for attention to summaries of groups of tokens: which rank makes each summary, and from which tokens
"""
