"""Reading and tokenizing users' corpora.

A corpus goes through one pipeline, a little at a time:

    a path or a name --sources--> files --records--> texts or chats --encoding--> tokens --tokenizing--> a folder
         (listing, formats,      (files, decoding,           (control_tokens,            (storing,
          ambiguity)              json_files, tables)         windows, chat)              waiting)
"""
