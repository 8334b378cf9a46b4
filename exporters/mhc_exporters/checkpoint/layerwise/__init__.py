"""Exporting deepseek_v4 and glm5_next in the memory of one layer: trace each kind once, then copy the weights."""
