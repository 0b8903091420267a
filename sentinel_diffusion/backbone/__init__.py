"""One way to call the text encoders and the denoiser of every family of pipelines."""
