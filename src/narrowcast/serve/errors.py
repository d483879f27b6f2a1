"""Why a request gets no answer."""

from narrowcast.errors import ArgumentError

_LONGEST_MESSAGE = 1000  # it may quote the request


class RequestError(ArgumentError):
    """`param` names the field at fault, and `code` the kind of fault, as in OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param, self.code, self.status = param and param[:_LONGEST_MESSAGE], code, status

    @property
    def fields(self) -> dict[str, str | None]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}
