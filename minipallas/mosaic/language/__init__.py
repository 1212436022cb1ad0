"""What `minipallas.tpu` exports, beyond the shared language."""
