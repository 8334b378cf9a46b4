"""The `ai.mhc` operators: schema, float64 reference, function bodies and nodes."""
