"""A short story: the text of the demo, of timed prompts, and of studies that are given no other."""

from pathlib import Path

STORY_FILE = Path(__file__).with_name("story.txt")
STORY = STORY_FILE.read_text("utf-8").strip()
