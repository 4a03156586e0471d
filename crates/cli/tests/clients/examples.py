"""What the tests of both clients ask."""

from typing import Literal

from pydantic import BaseModel, Field

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ABOUT_WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]


class Weather(BaseModel):
    city: str


class Booking(BaseModel):
    seats: int = Field(ge=1, le=9)
    side: Literal["port", "starboard"]
