"""The tuned CPU engine: it decodes only the crop, which a C kernel resizes and normalizes."""
