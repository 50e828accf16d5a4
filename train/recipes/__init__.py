"""What each system learns from, its loss and its score. `base` has what the loop asks of a recipe."""

from .base import Recipe
from .contrastive import ContrastiveRecipe
from .ctc import CTCRecipe
from .langid import LangIDRecipe
from .mu2slam import Mu2SLAMRecipe
from .nlu import NLURecipe
from .slu import SLURecipe

RECIPES: dict[str, type[Recipe]] = {
    "ctc": CTCRecipe,
    "nlu": NLURecipe,
    "slu": SLURecipe,
    "langid": LangIDRecipe,
    "contrastive": ContrastiveRecipe,
    "mu2slam": Mu2SLAMRecipe,
}
