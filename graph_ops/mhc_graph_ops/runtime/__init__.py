"""Running models on CPU: the custom-op library, sessions, decoding and generated inputs."""
