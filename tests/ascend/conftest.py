from support.compiled_models import no_cann, stand_in_acl, stand_in_atc

__all__ = ["no_cann", "stand_in_acl", "stand_in_atc"]
