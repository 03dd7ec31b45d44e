"""Reading users' files: corpora and settings.

A corpus goes through one pipeline, a little at a time:

    a path or a name --sources--> files --records--> texts or chats --encoding--> tokens --tokenizing--> a folder
                     (formats)          (json_files, tables)        (windows, chat)      (waiting)
"""
