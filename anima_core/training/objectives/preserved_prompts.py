"""Choosing the prompts that the preservation objective holds still."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from ...base.errors import require, some_of
from ...base.hashing import key_of
from ...data.sources.captions import TRIGGER_MARK
from ...data.sources.triggers import Trigger, has_trigger, plain_caption, replace_trigger

_EMPTY_EVERY = 10
"""One in about so many is the empty prompt, which CFG steers away from."""

# Runs resume exactly only while this stays as it is. Scoring has a list of its own, so that it draws unseen prompts.
BUILT_IN = """\
1girl, solo, adult, long black hair, blazer, office, sitting at a desk
1boy, solo, short brown hair, hoodie, city street, night, neon lights
1girl, solo, blonde hair, twintails, blue eyes, white dress, sunflower field
1boy, solo, white hair, red eyes, black coat, upper body, grey background
1girl, solo, pink hair, cat ears, maid, holding a tray, cafe
1girl, solo, dark skin, curly hair, yellow raincoat, umbrella, rain
1boy, muscular, beard, plate armor, holding a sword, castle ruins
1girl, solo, green hair, witch hat, riding a broom, full moon
2girls, holding hands, yukata, summer festival, fireworks
1girl, 1boy, dancing, ballroom, formal clothes, chandelier
multiple boys, adult, soccer uniform, running, stadium, from below
1girl, solo, portrait, close-up, freckles, orange hair, glasses, white background
1boy, solo, full body, standing, business suit, simple background
1girl, solo, from behind, ponytail, backpack, mountain trail
1girl, solo, adult, purple hair, cardigan, yawning
1girl, solo, monochrome, manga, screentone, surprised
old woman, grey hair, knitting, rocking chair, fireplace
old man, straw hat, fishing, wooden pier, sunrise
masterpiece, best quality, 1girl, solo, red hair, kimono, cherry blossoms
masterpiece, best quality, 1boy, solo, blue hair, headphones, train interior
masterpiece, best quality, no humans, scenery, floating islands, clouds
no humans, tabby cat, sleeping, windowsill, potted plant
no humans, red dragon, flying, volcano, smoke
no humans, mecha, hangar, science fiction, sparks
no humans, food focus, ramen, steam, chopsticks
no humans, bedroom, bookshelf, evening, cluttered desk
pixel art, a slime in a dungeon
watercolor, a canal with small bridges and bicycles
oil painting, a bowl of lemons on a tablecloth
pencil sketch, a galloping horse
3d render, a toy locomotive on a carpet
flat color, a fox in a snowy forest
A woman with braided hair repairs a clock in a dim workshop.
A tall man in a green cloak crosses a desert, leading a camel.
Three fishermen mend their nets on a bright beach.
A nurse with short hair drinks coffee on a rooftop at dawn.
An elf archer crouches on a mossy branch.
A crowded market street, with paper lanterns and fruit stalls.
A whale swims above a coral reef, lit from the surface.
A sports car is parked outside a roadside diner.
a red circle on a black background
a green triangle on a white background
a yellow star on a grey background
a blue square on a white background
a purple cross on a grey background
an orange star on a black background
a blue circle on a white background
a red cross on a white background""".splitlines()


def _without_triggers(triggers: Sequence[Trigger]) -> list[str]:
    """As many captions as there are built-in prompts. They differ least from the trained ones, so they teach most."""
    captions = set()
    for caption in {plain_caption(item) for trigger in triggers for item in trigger.items}:
        for trigger in triggers:
            caption = replace_trigger(caption, trigger.word, "")
        captions.add(caption)
    return list(itertools.islice(itertools.cycle(sorted(captions, key=key_of)), len(BUILT_IN)))


def preserved_prompts(
    triggers: Sequence[Trigger], given: Sequence[str], built_in: Sequence[str], note: Callable[[str], None]
) -> list[str]:
    """List equally likely prompts. None has a trigger word, since that would undo the training."""
    words = [trigger.word for trigger in triggers]
    wanted = given or [*built_in, *_without_triggers(triggers)]
    prompts = [prompt for prompt in wanted if not any(has_trigger(prompt, word) for word in [*words, TRIGGER_MARK])]
    require(bool(prompts), f"Every one of preservation_prompts has a trigger word ({some_of(words)}). Leave it out.")
    if given and (left_out := len(given) - len(prompts)):
        note(f"{left_out} of preservation_prompts have a trigger word, so they are not preserved.")
    return [*prompts, *[""] * (len(prompts) // _EMPTY_EVERY)]
