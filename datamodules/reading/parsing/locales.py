"""Month names and currency symbols of other countries, from Babel. Each table is loaded when it is first needed."""

import re
import unicodedata
from functools import cache

from babel import Locale
from babel.core import get_global
from babel.numbers import get_currency_symbol, get_territory_currencies

# Loading all of Babel's thousand locales would take seconds.
_LOCALES = (
    "en_US de_DE de_AT fr_FR es_ES es_PE nl_NL it_IT pt_BR ca_ES sv_SE da_DK nb_NO fi_FI pl_PL cs_CZ hu_HU ro_RO "
    "el_GR tr_TR ru_RU uk_UA id_ID ms_MY en_ZA en_PK"
)
_WORD = re.compile(r"[^\W\d_]+")
# Short words beside a month are passed over, as in "5 de marzo", "den 5 mars" and "1er mai".
_LONGEST_PARTICLE = 3


def in_english(date: str) -> str:
    """A date with its month's English abbreviation, and without its weekday. Raises ValueError on other words."""
    months, weekdays = _calendar_words()
    words = [*_WORD.finditer(date := _plain(date))]
    # The last, since a weekday comes first and may be spelled as a month: "mar" is also the Spanish Tuesday.
    month = next((each for each in reversed(words) if each[0] in months), None)
    others = [each[0] for each in words if each is not month]
    if not month or any(len(word) > _LONGEST_PARTICLE and word not in weekdays for word in others):
        raise ValueError(date)
    before, after = (re.findall(r"\d+", each) for each in (date[: month.start()], date[month.end() :]))
    return "-".join([*before, months[month[0]], *after])


def is_currency(symbol: str) -> bool:
    return symbol in get_global("all_currencies") or symbol.rstrip(".").casefold() in _currency_symbols()


@cache
def _calendar_words() -> tuple[dict[str, str], set[str]]:
    """The English abbreviation for each name of a month, and the words in the names of weekdays."""
    english = Locale("en").months["format"]["abbreviated"]
    months, weekdays = {"mrz": "Mar"}, set()  # Windows' German March
    for locale in map(Locale.parse, _LOCALES.split()):
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                weekdays.update(_WORD.findall(_plain(" ".join(locale.days[context][width].values()))))
                for number, name in locale.months[context][width].items():
                    months.setdefault(_WORD.findall(_plain(name))[-1], english[number])
    return months, weekdays


@cache
def _currency_symbols() -> set[str]:
    used = ((money, locale) for locale in _LOCALES.split() for money in get_territory_currencies(locale[-2:]))
    symbols = {get_currency_symbol(*each).rstrip(".").casefold() for each in used}
    return symbols | {"fr"}  # Babel has only CHF for the Swiss franc


def _plain(text: str) -> str:
    """Without letter case and accents, which are often left off in typing."""
    return "".join(
        each for each in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(each)
    )
