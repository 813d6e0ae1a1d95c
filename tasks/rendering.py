"""Drawing one frame of an agent's episode."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

HEIGHT, PANEL_WIDTH, BAR_WIDTH = 240, 130, 22
BACKGROUND_COLOUR, TEXT_COLOUR, HIGH_COLOUR, LOW_COLOUR = "#202124", "#f1f3f4", "#009e73", "#d55e00"


def render_frame(pixels: np.ndarray, frame_index: int, total_reward: float, confidences: list[float]) -> Image.Image:
    """`pixels`, of shape `(height, width, 3)`, beside a panel with a bar for each player's confidence."""
    width = HEIGHT * pixels.shape[1] // pixels.shape[0]
    panel_width = max(PANEL_WIDTH, BAR_WIDTH * len(confidences) + 20)
    canvas = Image.new("RGB", (width + panel_width, HEIGHT), BACKGROUND_COLOUR)
    canvas.paste(Image.fromarray(pixels).resize((width, HEIGHT), Image.Resampling.NEAREST))
    draw, top, bottom = ImageDraw.Draw(canvas), 76, HEIGHT - 24
    wager = f"confidence {np.mean(confidences):.2f}" if confidences else "no wager"
    caption = f"frame {frame_index}\nreturn {total_reward:g}\n{wager}"
    draw.text((width + 10, 8), caption, TEXT_COLOUR, ImageFont.load_default(14))
    for player, confidence in enumerate(confidences):
        left = width + 10 + BAR_WIDTH * player
        right = left + BAR_WIDTH - 4
        colour = HIGH_COLOUR if confidence > 0.5 else LOW_COLOUR
        draw.rectangle((left, bottom - confidence * (bottom - top), right, bottom), colour)
        draw.rectangle((left, top, right, bottom), outline=TEXT_COLOUR)
        draw.line((left, (top + bottom) / 2, right, (top + bottom) / 2), TEXT_COLOUR)
        if len(confidences) > 1:
            draw.text(((left + right) / 2, bottom + 12), str(player + 1), TEXT_COLOUR, anchor="mm")
    return canvas
