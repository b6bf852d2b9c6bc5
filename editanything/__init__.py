"""EditAnything on LTX-2.3: splitting its LoRA, and editing video with it.

Only `editanything.runtime` imports torch and diffusers.
"""
