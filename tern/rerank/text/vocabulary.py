"""Maps the English words of a text query to an Attribute-Graph's object classes, placements and numbers."""


def _by_word(groups: dict[str, str]) -> dict[str, str]:
    """Turn {meaning: "word, word"} into {word: meaning}."""
    return {word: meaning for meaning, words in groups.items() for word in words.split(", ")}


# Synonyms and hyponyms of the detector's classes. A class's own name matches too, and need not be listed.
CLASS_WORDS = _by_word(
    {
        "person": "man, woman, boy, girl, child, kid, baby, toddler, teenager, adult, people, guy, lady, gentleman, "
        "male, female, someone, somebody, crowd, family, mother, father, player, rider, skier, surfer, skater, "
        "skateboarder, snowboarder, cyclist, biker, climber, hiker, swimmer, batter, catcher, umpire, chef, worker, "
        "officer, soldier, student, passenger, pedestrian, spectator",
        "bicycle": "bike",
        "car": "taxi, cab, van, jeep, suv",
        "motorcycle": "motorbike, scooter, moped, dirt bike, motor bike",
        "airplane": "plane, aeroplane, jet, aircraft, airliner, jetliner",
        "train": "locomotive, tram, trolley",
        "truck": "lorry, pickup",
        "boat": "ship, sailboat, yacht, canoe, kayak, ferry",
        "traffic light": "stoplight, traffic signal",
        "fire hydrant": "hydrant",
        "parking meter": "meter",
        "bird": "duck, goose, pigeon, seagull, gull, parrot, swan, owl",
        "cat": "kitten, kitty",
        "dog": "puppy, pup",
        "horse": "pony, foal",
        "sheep": "lamb, ram",
        "cow": "cattle, bull, calf, ox",
        "handbag": "purse",
        "tie": "necktie",
        "suitcase": "luggage",
        "skis": "ski",
        "sports ball": "ball",
        "baseball bat": "bat",
        "baseball glove": "mitt",
        "skateboard": "skate board",
        "snowboard": "snow board",
        "surfboard": "surf board",
        "tennis racket": "racket, racquet",
        "cup": "mug",
        "sandwich": "burger, hamburger",
        "hot dog": "hotdog",
        "donut": "doughnut",
        "cake": "cupcake",
        "chair": "armchair, stool",
        "couch": "sofa",
        "potted plant": "houseplant",
        "dining table": "table",
        "tv": "television, monitor",
        "remote": "controller, remote control",
        "cell phone": "phone, cellphone, smartphone",
        "oven": "stove",
        "refrigerator": "fridge",
        "scissors": "scissor",
        "teddy bear": "teddy, stuffed animal, stuffed bear",
        "hair drier": "hair dryer",
    }
)
PLACEMENT_WORDS = _by_word(
    {
        "above": "on, atop, top of, above, over, ride",
        "below": "bottom of, under, underneath, beneath, below",
        "touching": "in, inside, hold, carry, wear, hug, swing, use, eat",
        "near": "near, side of, next to, beside, by, at, with, behind, in front of, alongside",
        "left": "left of",
        "right": "right of",
    }
)
# The placements that two regions can show. They are too coarse to tell whether objects touch, as "on" implies.
DIRECTION_WORDS = ("left of", "right of", "above", "under", "underneath", "beneath", "below")
NUMBERS = {
    word: count
    for count, name in enumerate(["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"], 1)
    for word in (name, str(count))
}
