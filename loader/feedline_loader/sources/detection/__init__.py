"""Images with boxes. Each format's module fills an `index.Annotations`, which `source` serves."""
