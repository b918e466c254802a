//! Why a call failed, and how its client is told.

use std::{error::Error, io};

use bytes::Bytes;
use h2::Reason;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
    response::Parts,
};

use super::grpc;
use crate::{pool::Fate, proxy::pool::Refusal};

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{1}")]
    Request(StatusCode, &'static str),
    #[error("the request's body is malformed or was cut short")]
    BrokenBody,
    #[error("no route matches this host and path")]
    NoRoute,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("cannot connect to a backend: {0}")]
    Unreachable(io::Error),
    #[error("the backend gave no whole response: {0}")]
    Backend(Box<dyn Error>),
    #[error("the backend reset the stream: {0}")]
    Reset(Reason),
    #[error("the backend did not run the request, and its body is too long to send again")]
    TooLongToResend,
    #[error("the backend sent no response in time")]
    Timeout,
    #[error("the call's deadline has passed")]
    Deadline,
    #[error("a drain's deadline has passed")]
    Cut,
    #[error("the gateway is holding too many bytes")]
    Overflow,
}

/// An attempt that brought no response.
pub(super) struct Miss {
    pub(super) fate: Fate,
    pub(super) failure: Failure,
}

impl Failure {
    pub(super) fn backend(cause: impl Into<Box<dyn Error>>) -> Self {
        Self::Backend(cause.into())
    }

    pub(super) fn with(self, fate: Fate) -> Miss {
        Miss {
            fate,
            failure: self,
        }
    }

    /// The response to a call that has had none.
    pub(super) fn response(&self, is_grpc: bool) -> (Parts, Bytes) {
        let (mut head, ()) = Response::new(()).into_parts();
        if is_grpc {
            head.headers = self.trailers();
            head.headers.insert(CONTENT_TYPE, grpc::CONTENT_TYPE);
            return (head, Bytes::new());
        }
        let body = format!("ebbgate: {self}\n");
        head.status = self.status();
        head.headers.insert(
            CONTENT_TYPE,
            HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        (head, body.into())
    }

    /// The end of a gRPC call.
    pub(super) fn trailers(&self) -> HeaderMap {
        let code = match self {
            Self::Request(..) | Self::BrokenBody => grpc::Code::Internal,
            Self::NoRoute => grpc::Code::Unimplemented,
            Self::Timeout | Self::Deadline => grpc::Code::DeadlineExceeded,
            Self::Overflow | Self::Reset(Reason::ENHANCE_YOUR_CALM) => {
                grpc::Code::ResourceExhausted
            }
            Self::Reset(Reason::CANCEL) => grpc::Code::Cancelled,
            Self::Reset(Reason::INTERNAL_ERROR) => grpc::Code::Internal,
            _ => grpc::Code::Unavailable,
        };
        grpc::trailers(code, &format!("ebbgate: {self}"))
    }

    /// For a response that has begun. Never one that says it is whole, or was not run.
    pub(super) fn reason(&self) -> Reason {
        match self {
            Self::Deadline | Self::Reset(Reason::CANCEL) => Reason::CANCEL,
            Self::Overflow => Reason::ENHANCE_YOUR_CALM,
            _ => Reason::INTERNAL_ERROR,
        }
    }

    fn status(&self) -> StatusCode {
        match self {
            Self::Request(status, _) => *status,
            Self::BrokenBody => StatusCode::BAD_REQUEST,
            Self::NoRoute => StatusCode::NOT_FOUND,
            Self::Backend(_) | Self::Reset(_) => StatusCode::BAD_GATEWAY,
            Self::Timeout | Self::Deadline => StatusCode::GATEWAY_TIMEOUT,
            Self::Refused(_)
            | Self::Unreachable(_)
            | Self::TooLongToResend
            | Self::Cut
            | Self::Overflow => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

impl From<Failure> for Miss {
    fn from(failure: Failure) -> Self {
        failure.with(Fate::MayHaveRun)
    }
}
