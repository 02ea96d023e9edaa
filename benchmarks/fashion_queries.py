"""Queries for the Fashion Product Images, each with its right products. The German is model-labelled."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

Product = Mapping[str, str]  # a row of products.csv
QuerySet = dict[str, set[str]]  # each text's right images

MIN_PRODUCTS = 3  # for a combination of attributes to become a query

GENDERS = {"Men": "Herren", "Women": "Damen"}
COLOURS = {
    "Beige": "beige",
    "Black": "schwarze",
    "Blue": "blaue",
    "Brown": "braune",
    "Cream": "cremefarbene",
    "Green": "grüne",
    "Grey": "graue",
    "Maroon": "weinrote",
    "Navy Blue": "marineblaue",
    "Olive": "olivgrüne",
    "Orange": "orangefarbene",
    "Pink": "rosa",
    "Purple": "lila",
    "Red": "rote",
    "Silver": "silberne",
    "White": "weiße",
    "Yellow": "gelbe",
}
ARTICLES = {
    "Backpacks": "Rucksäcke",
    "Belts": "Gürtel",
    "Caps": "Kappen",
    "Casual Shoes": "Freizeitschuhe",
    "Flats": "flache Schuhe",
    "Flip Flops": "Zehentrenner",
    "Formal Shoes": "Anzugschuhe",
    "Handbags": "Handtaschen",
    "Heels": "Absatzschuhe",
    "Jackets": "Jacken",
    "Jeans": "Jeans",
    "Kurtas": "Kurtas",
    "Sandals": "Sandalen",
    "Shirts": "Hemden",
    "Shorts": "kurze Hosen",
    "Socks": "Socken",
    "Sports Shoes": "Sportschuhe",
    "Sunglasses": "Sonnenbrillen",
    "Sweaters": "Pullover",
    "Sweatshirts": "Sweatshirts",
    "Ties": "Krawatten",
    "Tops": "Oberteile",
    "Track Pants": "Trainingshosen",
    "Trousers": "Hosen",
    "Tshirts": "T-Shirts",
    "Wallets": "Geldbörsen",
    "Watches": "Uhren",
}
MODEL_NUMBER = re.compile(r"(?=.*\d.*\d)[\w-]{5,}")  # a word of five or more characters, with two digits


def query_sets(products: Sequence[Product]) -> dict[str, QuerySet]:
    titles: QuerySet = defaultdict(set)
    model_numbers: QuerySet = defaultdict(set)
    by_attributes = defaultdict(set)
    for product in products:
        titles[product["title"]].add(product["image"])
        for word in filter(MODEL_NUMBER.fullmatch, product["title"].split()):
            model_numbers[word].add(product["image"])
        by_attributes[product["baseColour"], product["articleType"], product["gender"]].add(product["image"])

    english: QuerySet = {}
    german: QuerySet = {}
    for (colour, article, gender), images in by_attributes.items():
        if len(images) >= MIN_PRODUCTS and colour in COLOURS and article in ARTICLES and gender in GENDERS:
            english[f"{colour} {article} for {gender}".lower().replace("tshirts", "t-shirts")] = images
            german[f"{COLOURS[colour]} {ARTICLES[article]} für {GENDERS[gender]}"] = images
    return {"titles": dict(titles), "model numbers": dict(model_numbers), "attributes": english, "German": german}
