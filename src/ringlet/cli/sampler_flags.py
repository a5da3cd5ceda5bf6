"""The flags of llama.cpp's further samplers. All of them are off by default."""

from typing import TYPE_CHECKING, Annotated

from ringlet.cli.flag_groups import option
from ringlet.cli.generation_flags import unescaped

if TYPE_CHECKING:
    from ringlet.llm.options import Options


def sampler_flags(
    samplers: Annotated[
        str | None, option(metavar="ORDER", help="The samplers to run, as 'top_k;xtc;temperature' or kxt.")
    ] = None,
    typical: Annotated[float | None, option(metavar="P", help="Typical sampling's mass; 1 is off.")] = None,
    top_n_sigma: Annotated[
        float | None, option(metavar="N", help="Keep logits within N deviations of the best; 0 is off.")
    ] = None,
    xtc_probability: Annotated[
        float | None, option(metavar="P", help="Share of tokens at which XTC excludes the top choices.")
    ] = None,
    xtc_threshold: Annotated[
        float | None, option(metavar="P", help="Probability of XTC's top choices.")
    ] = None,
    dynatemp_range: Annotated[
        float | None, option(metavar="X", help="Let the temperature follow the entropy, by up to X each way.")
    ] = None,
    dynatemp_exp: Annotated[float | None, option(metavar="X", help="Dynamic temperature's exponent.")] = None,
    dry_multiplier: Annotated[
        float | None, option(metavar="X", help="DRY's penalty on repeated phrases; 0 is off.")
    ] = None,
    dry_base: Annotated[float | None, option(metavar="X", help="Growth of DRY's penalty per token.")] = None,
    dry_allowed_length: Annotated[
        int | None, option(metavar="N", help="Longest repetition that DRY allows.")
    ] = None,
    dry_penalty_last_n: Annotated[
        int | None, option(metavar="N", help="Tokens that DRY looks back on; -1 is all.")
    ] = None,
    dry_sequence_breaker: Annotated[
        list[str] | None, option(metavar="TEXT", help="Text that ends a phrase for DRY, or none. Repeats.")
    ] = None,
    mirostat: Annotated[
        int | None, option(metavar="N", help="Mirostat 1 or 2, in place of the other samplers; 0 is off.")
    ] = None,
    mirostat_ent: Annotated[float | None, option(metavar="TAU", help="Mirostat's target entropy.")] = None,
    mirostat_lr: Annotated[float | None, option(metavar="ETA", help="Mirostat's learning rate.")] = None,
) -> "Options":
    from ringlet.llm.options import Options, resolve_options, supported_samplers

    breakers = [unescaped(each) for each in dry_sequence_breaker or () if each != "none"]
    options = Options(
        samplers=None if samplers is None else supported_samplers(samplers),
        typical_p=typical, top_n_sigma=top_n_sigma,
        xtc_probability=xtc_probability, xtc_threshold=xtc_threshold,
        dynatemp_range=dynatemp_range, dynatemp_exponent=dynatemp_exp,
        dry_multiplier=dry_multiplier, dry_base=dry_base, dry_allowed_length=dry_allowed_length,
        dry_penalty_last_n=dry_penalty_last_n,
        dry_sequence_breakers=breakers if dry_sequence_breaker else None,
        mirostat=mirostat, mirostat_tau=mirostat_ent, mirostat_eta=mirostat_lr,
    )  # fmt: skip
    resolve_options(options)  # refuses a bad option before any download
    return options
