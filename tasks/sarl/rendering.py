"""An episode as frames, with the agent's confidence beside the game."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
from PIL import Image

from metacog.errors import RecipeError
from metacog.rl import VectorEnvironment
from metacog.rl.backends import HostBackend
from metacog.tasks.rendering import render_frame

from .games import render_grid
from .learner import Learner
from .stages import TESTING


def render_game(agent: Learner, game: str, max_frames: int) -> list[Image.Image]:
    """One greedy episode, or its first `max_frames` frames."""
    frames: list[Image.Image] = []
    total_reward, spec, streams = 0.0, agent.specs[game], agent.create_streams(TESTING)
    if callable(spec.source):
        spec = spec._replace(source=partial(spec.source, render_mode="rgb_array"))
    envs = agent.environments_factory(spec=spec, count=1, streams=streams, is_resumable=False)
    with closing(envs), agent.use_evaluation_mode():
        while True:
            values, log_odds = agent(envs.states[0])
            confidences = [] if log_odds is None else log_odds.sigmoid().tolist()
            frames.append(render_frame(render_pixels(envs, game), len(frames), total_reward, confidences))
            step = envs.step(values.argmax(1)[None], streams.draw_uniforms(1, envs.draw_count))
            total_reward += float(step.reward)
            if step.terminated or step.truncated or len(frames) == max_frames:
                return frames


def render_pixels(envs: VectorEnvironment, game: str) -> np.ndarray:
    if not isinstance(envs.backend, HostBackend):
        return render_grid(envs.states[0, 0].cpu().numpy())
    try:
        pixels = envs.backend.envs[0][0].render()
    except (gym.error.DependencyNotInstalled, NotImplementedError) as error:
        raise RecipeError(f"{game} cannot be drawn: {str(error) or 'it has no render method.'}") from None
    if not isinstance(pixels, np.ndarray):
        raise RecipeError(f"{game} cannot be drawn: it has no rgb_array rendering.")
    return pixels
