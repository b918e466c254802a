package demo.spring;

import demo.Journal;
import demo.Sample;
import demo.Work;
import org.apache.dubbo.config.annotation.DubboService;
import org.apache.dubbo.config.spring.context.annotation.EnableDubbo;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;

/** The provider as most are written, with Spring's shutdown hook beside Dubbo's. */
@EnableDubbo
@SpringBootApplication(proxyBeanMethods = false)
public class Application {
  private static Journal journal;

  /** Takes its journal's path. */
  public static void main(String[] args) {
    journal = new Journal(args[0]);
    SpringApplication.run(Application.class);
    journal.note("ready");
  }

  /** A service that cannot work once Spring has closed it, like one that holds a database pool. */
  @DubboService(interfaceClass = Sample.class)
  public static class Service extends Work implements DisposableBean {
    private volatile boolean destroyed;

    public Service() {
      super(journal);
    }

    @Override
    public String call(String call) {
      String reply = super.call(call);
      if (destroyed) {
        throw new IllegalStateException("Spring has destroyed the service");
      }
      return reply;
    }

    @Override
    public void destroy() {
      destroyed = true;
    }
  }
}
