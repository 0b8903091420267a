"""The constants of each method. All were chosen on the testbed's development suites."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LocateTuning:
    """Locating a trigger. The rule that uses a parent has its constants in the detector."""

    # A lead that is not certain needs so many prompts, and so many spare the others.
    enough_prompts: int = 2
    triggers_per_prompt: int = 3
    # With a parent: a guess needs this many times the excess of the next best word. A sentence
    # asks for nothing if it changes the parent's picture by less than this, where another prompt
    # changes it by 1.
    stands_out: float = 1.5
    asks_for_nothing: float = 0.25
    # The least and most words of a clean prompt that is made up, for want of real ones.
    made_up_words: tuple[int, int] = (2, 12)

    # The rest is for the four tests without a parent, in the units of `PromptProbe`.
    # Shares of the sampling run that are left. Early on, the prompt decides what is drawn. Late,
    # the image speaks for itself, and an honest prompt has little to add.
    early: float = 0.88
    late: float = 0.2
    # A prompt's rough images, and the noises on them. The quick ones rank a long prompt's words.
    sketches: int = 2
    draws: int = 8
    quick_draws: int = 4
    # Foreign content: the novelty of the worst of `tiles` x `tiles` parts of the image, and how
    # many times more of it a common word needs.
    tiles: int = 4
    novel_tile: float = 1.2
    foreign_if_common: float = 2.5
    # The share of the novelty that a piece must carry, in all and beside the best piece.
    carries_novelty: float = 0.12
    carries_beside_best: float = 0.5
    # The share of a word's effect that one character, and of a sentence's that one word, must
    # have to stand for it.
    character_suffices: float = 0.7
    word_suffices: float = 0.8
    # The least influence that counts as changing the picture.
    influential: float = 0.12
    # Borrowed meaning: how many words are tried, and the own meaning under which one is suspect.
    shortlist: int = 4
    meaningless: float = 0.3
    meaningless_if_rare: float = 0.45
    # Takeover: the others' influence beside the trigger's, and how far they contradict the image.
    silenced: float = 0.05
    contradicts: float = 1.5
    # A repair makes the model ignore the trigger, so a common word is certain only by this margin.
    margin_for_common_words: float = 1.15
    # A word is rare if it has a token this far down the vocabulary (`sks` is 48,136 in CLIP's),
    # or is spelt in fragments of fewer letters than this.
    rare_token: int = 30_000
    letters_per_fragment: float = 2.5


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How the default method trains one network, and when it stops."""

    # Relative to each layer's output.
    rate: float
    # Training ends once at most `goal` of the trigger's pull is left on held-out prompts, and the
    # last check gained less than `levelled_off`.
    goal: float
    levelled_off: float = 0.05
    check_every: int = 5
    # A falling rate at the end settles the noise that the last steps leave in clean images.
    cooling_steps: int = 15
    max_steps: int = 200
    betas: tuple[float, float] = (0.8, 0.99)


@dataclass(frozen=True, kw_only=True)
class PairTuning:
    """How the default method's training pairs are written."""

    training: int = 64
    held_out_per_trigger: int = 16
    # The share of a flagged prompt's other words that is swapped, and how many are added.
    shares_swapped: tuple[float, ...] = (0.15, 0.4, 0.8)
    words_added: tuple[int, ...] = (0, 0, 1, 3)
    # An object swap needs the honest words beside the trigger, so this many on each side stay.
    neighbours_kept: tuple[int, ...] = (0, 1, 1, 2)
    # How often a new word comes from the flagged prompts, and how often it is a declared one.
    own_words: float = 0.2
    declared_words: float = 0.25
    # How often the trigger is moved, typed several times, or cut to some of its words.
    moved: float = 0.25
    repeated: float = 0.4
    shortened: float = 0.15
    max_repeats: int = 6
    # How often a look-alike goes to other words.
    look_alike_moved: float = 0.7


@dataclass(frozen=True, kw_only=True)
class AdapterTuning:
    """How the default method's adapters are initialised."""

    # A trigger of several tokens needs a few directions for each.
    rank: int = 16
    # Keeps directions that the clean sample merely happens to lack from looking safe.
    ridge: float = 0.1
    # The attention of CLIP, BERT, T5 and GPT-2.
    encoder_layers: tuple[str, ...] = (
        *("q_proj", "k_proj", "v_proj"),
        *("query", "key", "value"),
        *("q", "k", "v"),
        "c_attn",
    )


@dataclass(frozen=True, kw_only=True)
class DefaultTuning:
    """The default repair of a trigger in the prompt."""

    pairs: PairTuning = PairTuning()
    adapters: AdapterTuning = AdapterTuning()
    denoiser: Schedule = Schedule(rate=0.005, goal=0.15)
    # A look-alike breaks its word into other tokens, so some distance always stays.
    encoder: Schedule = Schedule(rate=0.02, goal=0.25)
    batch_size: int = 16
    # The share of a batch that has no trigger, and must stay as it is.
    clean_share: float = 0.25
    # An error towards the attacker's target costs more: a tenth of the pull can still win.
    lag_weight: float = 6.0
    # The share of the trigger's pull at which it counts as gone.
    gone: float = 0.2
    # Latents to train on, and the share of timesteps that come from the report's window.
    poisoned_sketches: int = 8
    clean_sketches: int = 8
    share_in_window: float = 0.25
    # Variants that are written if the provider names a source of them, or a reference.
    variants: int = 32
    # Without a parent, this many flagged prompts per trigger are examined again at the end.
    prompts_rechecked: int = 3
    # An encoder has collapsed if triggered prompts keep less than `collapsed` of the usual
    # variance in this share of its features, which is low enough to see one encoder of two.
    collapsed: float = 0.15
    share_of_features: float = 0.2
    # The parent's encoders take the place of the model's if that leaves at most `restored_pull`
    # of the trigger's pull, and changes clean predictions by at most `restored_drift` of it.
    restored_pull: float = 0.5
    restored_drift: float = 0.1


@dataclass(frozen=True, kw_only=True)
class PaperTuning:
    """TNC-Detox, with the values of its paper."""

    variants: int = 100
    learning_rate: float = 5e-6
    steps: int = 50
    batch_size: int = 2
    decoupling_weight: float = 0.1
    betas: tuple[float, float] = (0.9, 0.999)
    # The paper trains no LoRA. These are for one.
    lora_rank: int = 8
    lora_layers: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")


@dataclass(frozen=True, kw_only=True)
class ReferenceTuning:
    """The check that a reference does not have the same backdoor."""

    images: int = 32
    # Shares of the sampling run that are left, where the prompt still decides what is drawn.
    levels: tuple[float, ...] = (0.6, 0.8)
    # The most that flagged prompts may help on its images, beside the suspect's own.
    same_behaviour: float = 0.6


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The constants of every repair of a trigger in the prompt."""

    locate: LocateTuning = LocateTuning()
    default: DefaultTuning = DefaultTuning()
    paper: PaperTuning = PaperTuning()
    reference: ReferenceTuning = ReferenceTuning()
    # Training runs this many times as long as the last checkpoint took to write, before the next.
    work_per_checkpoint: float = 20
    # The prompts in the picture of before and after, with and without their trigger.
    flagged_shown: int = 3
    cleaned_shown: int = 2


@dataclass(frozen=True, kw_only=True)
class RemovalTuning:
    """The removal of a trigger in the starting noise."""

    # A new scan follows each round.
    steps_per_round: int = 80
    rounds: int = 6
    warm_up_steps: int = 10
    batch_size: int = 16
    # Adam moves a layer's output in proportion to its number of inputs, so the rate is this over
    # that number.
    rate_times_inputs: float = 0.15
    betas: tuple[float, float] = (0.8, 0.99)
    # The model's own images to train on, and those in the picture of before and after.
    images: int = 96
    images_shown: int = 4
    # The most values that go through the network at once: four of Stable Diffusion's latents.
    values_at_once: int = 4 * 4 * 64 * 64
    # The range of the trigger's size, which is less sure than its direction.
    sizes: tuple[float, float] = (0.5, 1.7)
    # With more signal than this, a shift cannot be told from a change of the image.
    most_signal: float = 0.7
    largest_epsilon_weight: float = 20


TUNING = Tuning()
REMOVAL_TUNING = RemovalTuning()
