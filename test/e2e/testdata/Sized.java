import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;

// Sized keeps 40 MB alive, makes 4 GB of garbage, and then says each second what it sees.
public class Sized {
    public static void main(String[] args) throws InterruptedException {
        byte[][] live = new byte[4000][];
        for (int i = 0; i < 400_000; i++) {
            live[i % live.length] = new byte[10_000];
        }
        Runtime runtime = Runtime.getRuntime();
        OperatingSystemMXBean system = ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
        while (live.length > 0) {
            System.out.printf("memory=%dMi heap=%s cores=%d%n", system.getTotalMemorySize() >> 20,
                runtime.maxMemory() <= 128 << 20 ? "fits" : runtime.maxMemory(), runtime.availableProcessors());
            Thread.sleep(1000);
        }
    }
}
