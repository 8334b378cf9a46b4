"""The user's CANN toolkit: finding it, building the plugin against it and running ATC."""
