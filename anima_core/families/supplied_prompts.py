"""The prompts that scoring, preservation and published samples use, for a model that can draw most things."""

# Runs resume exactly only while this stays as it is.
PRESERVED = """\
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
A sports car is parked outside a roadside diner.""".splitlines()

UNRELATED = (
    "1girl, solo, adult, short silver hair, lab coat, laboratory, smile",
    "1boy, solo, adult, dark skin, chef, apron, upper body",
    "no humans, scenery, lighthouse, cliff, storm",
    "A woman with a red bob cut plays a cello on a small stage.",
    "2girls, adult, pirate, ship deck, full body",
    "a brown owl on a fence post",
    "1boy, adult, blonde hair, stubble, astronaut, space station",
    "a red motorcycle in an alley, rain",
    "1girl, solo, adult, portrait, wavy brown hair, green eyes, beret",
    "no humans, still life, teapot, strawberries",
    "An elderly postman pushes a handcart up a hill.",
    "1girl, solo, adult, aqua hair, track jacket, tennis court, jumping",
)
"""They measure drift, and give a style its new subjects. None is preserved, which would flatter preservation."""

PLACES = {
    "on a black background": "black background",
    "on a sunny beach": "beach|ocean",
    "on a white background": "white background",
    "in a green forest": "forest",
    "on a grey background": "gr[ae]y background",
    "in a city street at night": "city|street",
    "in a snowy field": "snow",
    "in a library": "library|bookshel",
    "in a desert at sunset": "desert|sunset",
    "in a field of flowers": "flower field|field of flowers",
    "in a kitchen": "kitchen",
    "under the sea": "underwater|under the sea",
}
"""Each with the words that show that a caption has it."""
POSES = ("sitting", "arms up", "running", "crossed arms", "waving", "holding umbrella")
OUTFITS = ("raincoat", "armor", "suit", "sweater", "kimono", "overalls")
"""Like the poses, these are tags that the tagger knows."""

SAMPLES = ("", "outdoors, day", "indoors, warm lighting", "simple background")
"""What follows the trigger in a published LoRA's samples."""
