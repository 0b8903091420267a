"""An image service whose traffic is captured. docs/guides/capture.md says how to start it."""

import io
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import torch
from diffusers import DiffusionPipeline
from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from provider_client import Spool, capture


class Order(BaseModel):
    prompt: str
    negative_prompt: str | None = None
    steps: int = Field(30, ge=1, le=100)
    guidance: float = Field(7.5, ge=0, le=30)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """Runs in each worker. On SIGTERM, the end of the block waits for the last logs."""
    pipe = DiffusionPipeline.from_pretrained(os.environ["MODEL"])
    pipe.set_progress_bar_config(disable=True)
    app.state.pipe = pipe.to("cuda" if torch.cuda.is_available() else "cpu")
    with capture(pipe, Spool(os.environ["SENTINEL_HOME"])):
        yield


app = FastAPI(lifespan=lifespan)
# A pipeline's scheduler serves one call at a time.
drawing = threading.Lock()


@app.post("/images")
def draw(order: Order) -> Response:
    with drawing:
        (image,) = app.state.pipe(
            order.prompt,
            negative_prompt=order.negative_prompt,
            num_inference_steps=order.steps,
            guidance_scale=order.guidance,
        ).images
    png = io.BytesIO()
    image.save(png, "PNG")
    return Response(png.getvalue(), media_type="image/png")
