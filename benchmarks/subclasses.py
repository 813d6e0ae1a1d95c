"""A user's subclasses. They override a method and compute what it did, so the work is the same."""

from metacog.components import Cascade, Categoriser, EpisodicStore, SecondOrderWager, TeacherDistiller


class OwnCascade(Cascade):
    def update(self, activation, drive):
        return activation + self.rate * (drive - activation)


class NonlinearCascade(Cascade):
    """The ReLU changes no value here, but the update is no longer proved linear."""

    def update(self, activation, drive):
        return super().update(activation, drive).relu()


class OwnDistiller(TeacherDistiller):
    def feature_distance(self, *features):
        return super().feature_distance(*features)


class OwnWager(SecondOrderWager):
    def compare(self, inputs, outputs):
        return inputs - outputs


class OwnStore(EpisodicStore):
    def score(self, queries, keys):
        return super().score(queries, keys)


class OwnCategoriser(Categoriser):
    def scores(self, states, labels):
        return super().scores(states, labels)
