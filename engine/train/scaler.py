"""Loss scaling, which lifts gradients into the narrow range of fp16."""

from dataclasses import dataclass

MIN_SCALE = 1.0


@dataclass
class LossScaler:
    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    dynamic: bool = True
    streak: int = 0  # steps since the last overflow or growth

    def record(self, overflowed: bool) -> None:
        if not self.dynamic:
            return
        self.streak = 0 if overflowed else self.streak + 1
        if overflowed:
            self.scale = max(self.scale * self.backoff_factor, MIN_SCALE)
        elif self.streak == self.growth_interval:
            self.scale, self.streak = self.scale * self.growth_factor, 0
