"""Running an edit, on torch and diffusers."""
