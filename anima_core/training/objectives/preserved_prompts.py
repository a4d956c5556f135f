"""Choosing the prompts that the preservation objective holds still."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ...base.errors import require, some_of
from ...base.hashing import key_of
from ...data.sources.captions import TRIGGER_MARK
from ...data.sources.triggers import Trigger, has_trigger, plain_caption, replace_trigger
from ...families.profile import Profile
from ...weights.metadata import trigger_words

_EMPTY_EVERY = 10
"""One in about so many is the empty prompt, which CFG steers away from."""


def without_triggers(triggers: Sequence[Trigger], words: Sequence[str], count: int) -> list[str]:
    """So many captions without these words. They differ least from the trained ones, so they teach most."""
    captions = set()
    for caption in {plain_caption(item) for trigger in triggers for item in trigger.items}:
        for word in words:
            caption = replace_trigger(caption, word, "")
        captions.add(caption)
    return list(itertools.islice(itertools.cycle(sorted(captions, key=key_of)), count))


def usual_prompts(triggers: Sequence[Trigger], profile: Profile) -> list[str]:
    """The model's own list, and as many captions."""
    listed = [profile.style.rated(prompt) for prompt in profile.preserved]
    if not profile.preserves_captions:
        return listed
    words = trigger_words([trigger.word for trigger in triggers])
    return [*listed, *without_triggers(triggers, words, len(listed))]


def preserved_prompts(
    triggers: Sequence[Trigger], given: Sequence[str], usual: Sequence[str], note: Callable[[str], None]
) -> list[str]:
    """List equally likely prompts. None has a trigger word, since that would undo the training."""
    words = [trigger.word for trigger in triggers]
    prompts = [one for one in given or usual if not any(has_trigger(one, word) for word in [*words, TRIGGER_MARK])]
    require(bool(prompts), f"Every one of preservation_prompts has a trigger word ({some_of(words)}). Leave it out.")
    if given and (left_out := len(given) - len(prompts)):
        note(f"{left_out} of preservation_prompts have a trigger word, so they are not preserved.")
    return [*prompts, *[""] * (len(prompts) // _EMPTY_EVERY)]
