"""What is known of transformers' mHC models, with export-time stand-ins for the parts that do not trace correctly.

Nothing here imports transformers: a model that needs these has imported it already.
"""
