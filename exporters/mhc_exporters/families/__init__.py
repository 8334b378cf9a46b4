"""Export-time stand-ins for the parts of transformers' mHC models that do not trace correctly.

Nothing here imports transformers: a model that needs these has imported it already.
"""
