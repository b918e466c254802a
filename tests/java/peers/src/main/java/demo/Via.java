package demo;

import org.apache.dubbo.common.extension.Activate;
import org.apache.dubbo.rpc.Filter;
import org.apache.dubbo.rpc.Invocation;
import org.apache.dubbo.rpc.Invoker;
import org.apache.dubbo.rpc.Result;

/** Remembers which of its addresses the consumer chose. */
@Activate(group = "consumer")
public final class Via implements Filter {
  /** The port of this thread's last call. */
  static final ThreadLocal<Integer> PORT = new ThreadLocal<>();

  @Override
  public Result invoke(Invoker<?> invoker, Invocation invocation) {
    PORT.set(invoker.getUrl().getPort());
    return invoker.invoke(invocation);
  }
}
